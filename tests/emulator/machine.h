// What a kernel that was built for the host shares with the stand-in driver.
#pragma once

struct Index {
  unsigned x;
};

// A thread stops to meet the others of its block, or only those of its warp.
enum class Meeting { kBlock, kWarp };

struct Machine {
  void (*enter)(const void* parameter);
  char *shared_start, *shared_end;
  void (*meet)(Meeting meeting);
  Index thread, block, grid;
  void* dynamic_memory;
  unsigned allowed_dynamic_bytes;
};
