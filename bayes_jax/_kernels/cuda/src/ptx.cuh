// Instructions that NVRTC has no names for. The emulator has its own. All but `ReadThreadIndex` need sm_80.
#pragma once

#include "basics.cuh"

#ifdef __CUDACC__
// Adds A B to C. All lanes of a warp must call it together, each with its part as `fragments.cuh` lays it out.
BJ_DEVICE void Mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The instruction puts its first operand in the high half.
BJ_DEVICE unsigned NarrowPair(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

BJ_DEVICE void WidenPair(unsigned pair, float& first, float& second) {
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(first), "=f"(second)
      : "r"(pair));
}

// The compiler cannot lift this out of a loop, so what follows from it takes no registers between its uses.
BJ_DEVICE unsigned ReadThreadIndex() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Starts to copy 16 bytes from global to shared memory.
BJ_DEVICE void StartCopy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
BJ_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
