// The records that Python hands to the runtime. library.py mirrors them.
#pragma once

#include "common/types.h"

namespace emu {

// A buffer that the launches may touch. An address belongs to the buffer that starts nearest below it.
struct Buffer {
  u64 begin, end;
  const char* name;
};

struct Launch {
  void (*entry)(const void* params);
  const void* params;
  int params_bytes, blocks, threads, cluster, shared_bytes, wave_size;
  int resident_blocks;  // on the whole device
  int registers;        // that each thread starts with
  int overlaps_previous;
};

struct Job {
  const Launch* launches;
  const Buffer* buffers;
  int launch_count, buffer_count;
  u64 seed;
  double seconds;  // of processor time, for each launch
  int detect_races;
  int failed_launch;  // out
  char* error;        // out, to be freed. "@1f0;" stands for the source line at that offset in the kernel's image
};

}  // namespace emu
