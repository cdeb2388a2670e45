/* Spaces launches out at the pace that the agent sets. */
#pragma once

#include "cards.h"

/* Counts the kernels against the stream's card, and returns when it is their turn. The stream is never 0. */
void pace_stream(uint64_t kernels, CUstream stream);
