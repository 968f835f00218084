// What the lanes of a warp do together, and the instructions of `ptx.cuh`. All 32 lanes must take part.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "fragments.cuh"

constexpr int kMaxThreads = 1024;

// Each lane writes its part of a `Board`, and then reads all parts. Two boards take turns, so that a lane which is
// ahead cannot overwrite what another has yet to read.
template <class Board, class Write>
const Board& Exchange(unsigned mask, Write write) {
  static Board boards[kMaxThreads / 32][2];
  static bool turns[kMaxThreads];
  if (mask != ~0U) abort();
  Board& board = boards[threadIdx.x / 32][turns[threadIdx.x] ^= true];
  write(board, int(threadIdx.x % 32));
  machine.meet(Meeting::kWarp);
  return board;
}

template <class T>
struct ByLane {
  T at[32];
};

template <class T>
const ByLane<T>& Gather(unsigned mask, T value) {
  return Exchange<ByLane<T>>(mask, [&](ByLane<T>& board, int lane) { board.at[lane] = value; });
}

inline void __syncwarp() { machine.meet(Meeting::kWarp); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return Gather(mask, value).at[threadIdx.x % 32 / width * width + source % width];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return Gather(mask, value).at[threadIdx.x % 32 ^ flipped];
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const ByLane<bool>& votes = Gather(mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= unsigned{votes.at[lane]} << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

inline unsigned ReadThreadIndex() { return threadIdx.x; }

inline unsigned NarrowPair(float first, float second) {
  const _Float16 pair[] = {_Float16(first), _Float16(second)};
  return __builtin_bit_cast(unsigned, pair);
}

inline float FromHalf(unsigned pair, int which) {
  static const struct Table {
    float at[1 << 16];
    Table() {
      for (int bits = 0; bits < 1 << 16; bits++) at[bits] = __builtin_bit_cast(_Float16, (unsigned short)bits);
    }
  } table;
  return table.at[pair >> 16 * which & 0xffffU];
}

inline void WidenPair(unsigned pair, float& first, float& second) {
  first = FromHalf(pair, 0), second = FromHalf(pair, 1);
}

// Like a card, it rounds the sum toward zero.
__attribute__((no_sanitize("undefined"), optimize("O3"))) inline void Mma(float (&c)[4], const unsigned (&a)[4],
                                                                          unsigned b0, unsigned b1) {
  struct Factors {
    double a[16][16], b_transposed[8][16];
  };
  const Factors& factors = Exchange<Factors>(~0U, [&](Factors& board, int lane) {
    for (int i = 0; i < 8; i++) board.a[CellOfA(lane, i).row][CellOfA(lane, i).column] = FromHalf(a[i / 2], i % 2);
    for (int i = 0; i < 4; i++) {
      board.b_transposed[CellOfB(lane, i).column][CellOfB(lane, i).row] = FromHalf(i < 2 ? b0 : b1, i % 2);
    }
  });
  for (int i = 0; i < 4; i++) {
    const Cell cell = CellOfC(threadIdx.x % 32, i);
    double sum = c[i];
    for (int k = 0; k < 16; k++) sum += factors.a[cell.row][k] * factors.b_transposed[cell.column][k];
    const float nearest = sum;
    c[i] = __uint_as_float(__float_as_uint(nearest) - (fabs(nearest) > fabs(sum)));
  }
}

// A copy spoils its target at once, and arrives only when it is waited for.
struct PendingCopies {
  struct {
    void* to;
    const void* from;
  } at[16];
  int count;
};

inline PendingCopies& Pending() {
  static PendingCopies pending[kMaxThreads];
  return pending[threadIdx.x];
}

inline void StartCopy(void* to, const void* from) {
  if ((reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from)) % 16 != 0) abort();
  Pending().at[Pending().count++] = {memset(to, 0xff, 16), from};
}

inline void WaitForCopies() {
  for (int& count = Pending().count; count > 0; count--)
    memcpy(Pending().at[count - 1].to, Pending().at[count - 1].from, 16);
}
