// The very numbers that `jax.random` gives for a key. It uses Threefry-2x32 with 20 rounds, from Salmon et al.,
// "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include <algorithm>

#include "elementary.h"

namespace bayes_jax::sampling {

// What is added to the two words of the state after every four rounds. A `Word` is one word, or a vector of them.
template <class Word>
struct KeySchedule {
  KeySchedule() = default;
  BJ_INLINE KeySchedule(Word first, Word second) : high{first, second, first ^ second ^ 0x1bd11bdaU} {
    BJ_UNROLL for (uint32_t count = 0; count < 6; count++) low[count] = high[(count + 1) % 3] + count;
  }

  Word high[3], low[6];
};

// One round for each rotation.
template <int... kRotations, int N, class Word>
BJ_INLINE void Mix(Word (&high)[N], Word (&low)[N]) {
  (Unrolled<N>([&](auto i) BJ_LAMBDA {
     high[i] += low[i];
     low[i] = (low[i] << kRotations | low[i] >> (32 - kRotations)) ^ high[i];
   }),
   ...);
}

// Encrypts the counters (`high[i]`, `low[i]`) under `keys[i]`.
template <int N, class Word>
BJ_INLINE void Threefry(const KeySchedule<Word>* keys, Word (&high)[N], Word (&low)[N]) {
  // If this loop were unrolled, GCC would finish one vector before it starts the next.
  for (int count = 0;; count++) {
    Unrolled<N>([&](auto i) BJ_LAMBDA {
      high[i] += keys[i].high[count % 3];
      low[i] += keys[i].low[count];
    });
    if (count == 5) return;
    if (count % 2 == 0) {
      Mix<13, 15, 26, 6>(high, low);
    } else {
      Mix<17, 29, 16, 24>(high, low);
    }
  }
}

struct Key {
  uint32_t first, second;

  // This is `jax.random.split(key, n)[index]`, whatever n is.
  Key Split(uint32_t index) const {
    uint32_t high[1] = {}, low[1] = {index};
    const KeySchedule<uint32_t> schedule(first, second);
    Threefry(&schedule, high, low);
    return {high[0], low[0]};
  }
};

// Up to `kCount` lanes, each of which reads an array of `jax.random.uniform` with its own key, from its own place.
template <class T, int kCount>
class UniformStreams {
  typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using)
  // A round waits for the one before it, and this many vectors fill that time.
  static constexpr int kGroup = 4, kWords = kWidth<uint32_t>;
  static_assert(kCount % (kGroup * kWords) == 0);

 public:
  // Has `count` lanes from `lane` on read with one key, at places that are `stride` apart.
  void Set(int64_t lane, int64_t count, Key key, uint32_t place, uint32_t stride) {
    std::fill_n(Flat(firsts_) + lane, count, key.first);
    std::fill_n(Flat(seconds_) + lane, count, key.second);
    for (int64_t i = 0; i < count; i++, place += stride) Flat(places_)[lane + i] = place;
    for (int64_t vector = lane / kWords; vector * kWords < lane + count; vector++) {
      keys_[vector] = {firsts_[vector], seconds_[vector]};
    }
  }

  // Gives at least `count` lanes the values that lie `offset` after their places. `to` has room for all lanes.
  __attribute__((noinline)) void Read(int64_t offset, int64_t count, T* to) const {
    for (int64_t vector = 0; vector * kWords < count; vector += kGroup) {
      if (count > (vector + kGroup / 2) * kWords) {
        ReadVectors<kGroup>(offset, vector, to);
      } else {
        ReadVectors<kGroup / 2>(offset, vector, to);
      }
    }
  }

 private:
  // Takes turns between the words of two vectors, from their lower or their upper halves.
  template <int kHalf>
  struct Zip {
    static constexpr int At(int word) { return (word + kHalf * kWords) / 2 + word % 2 * kWords; }
  };

  template <int N>
  BJ_INLINE void ReadVectors(int64_t offset, int64_t first, T* to) const {
    Words high[N] = {}, low[N];
    Unrolled<N>([&](auto i) BJ_LAMBDA { low[i] = places_[first + i] + uint32_t(offset); });
    Threefry(keys_ + first, high, low);
    Unrolled<N>([&](auto i) BJ_LAMBDA { StoreFractions(high[i], low[i], to + (first + i) * kWords); });
  }

  static uint32_t* Flat(Words* words) { return reinterpret_cast<uint32_t*>(words); }

  // The leading bits become the mantissa of a number from 1 to 2. A double takes both words, and a float mixes them.
  BJ_INLINE static void StoreFractions(Words high, Words low, T* to) {
    const auto store = [&](auto bits, T* place) BJ_LAMBDA {
      const auto mantissa = (Bits<T>)(bits >> (8 * int(sizeof(T)) - kMantissaBits<T>));
      Store((Vector<T>)(mantissa | (Bits<T>)(Vector<T>{} + T(1))) - T(1), place);
    };
    if constexpr (sizeof(T) == 4) {
      store(high ^ low, to);
    } else {
      typedef uint64_t Longs __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using)
      store((Longs)Shuffle<float, Zip<0>>((Vector<float>)low, (Vector<float>)high), to);
      store((Longs)Shuffle<float, Zip<1>>((Vector<float>)low, (Vector<float>)high), to + kWidth<T>);
    }
  }

  Words firsts_[kCount / kWords] = {}, seconds_[kCount / kWords] = {}, places_[kCount / kWords] = {};
  KeySchedule<Words> keys_[kCount / kWords] = {};
};

}  // namespace bayes_jax::sampling
