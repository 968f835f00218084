// What a kernel that was built for the host shares with the stand-in driver.
#pragma once

struct Index {
  unsigned x;
};

struct Machine {
  void (*enter)(const void* parameter);
  char *shared_start, *shared_end;
  void (*barrier)();
  Index thread, block, grid;
};
