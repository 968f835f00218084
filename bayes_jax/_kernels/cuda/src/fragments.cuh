// Which entries of each matrix a lane holds in `mma.m16n8k16`, which adds A (16 × 16) times B (16 × 8) to C (16 × 8).
// These are the layouts of "Matrix Fragments for mma.m16n8k16 with floating point type" in NVIDIA's PTX manual.
// Two float16s share a register, with the earlier one in its low half.
#pragma once

struct Cell {
  int row, column;
};

// Four neighboring lanes make a quad.
__host__ __device__ constexpr Cell CellOfA(int lane, int i) {
  return {lane / 4 + 8 * (i / 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i / 4)};
}
__host__ __device__ constexpr Cell CellOfB(int lane, int i) { return {2 * (lane % 4) + i % 2 + 8 * (i / 2), lane / 4}; }
__host__ __device__ constexpr Cell CellOfC(int lane, int i) { return {lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2}; }
