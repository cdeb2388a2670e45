#pragma once

#include "budget.h"

/* A graph's allocation gets its memory only when the graph runs, so one is refused only if it could never fit. */
CUresult admit_graph_node(int card, uint64_t bytes, const char *call);
