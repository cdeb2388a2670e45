/* Each process counts its memory in a slot of the usage file. Call these only if that file is usable. */
#pragma once

#include "files.h"

/* This process's holdings by card, claimed on first use. Null if no slot can be had. */
struct holding *own_slot(void);

/* What all of the container's processes hold on a card. */
uint64_t container_bytes(int card);

void clear_dead_slots(void);
