// The jobs on pairs of Gaussian classes: k, its gradient, the best β, and the sum of the bounds. A lane takes one pair.
#include "tilted.h"

namespace bayes_jax {
namespace {

// A task has about this many multiplications, or more. Fewer would not repay the waking of a thread.
constexpr int64_t kTaskWork = 1 << 18;

// Up to here two vectors of pairs go together, and hide each other's waits. Wider ones would not fit the cache.
constexpr int kMaxNarrowFeatures = kVectorBytes > 32 ? 16 : 32;

// So few values do not repay a call of `memcpy`.
template <class T>
BJ_INLINE void CopyShort(const T* from, int count, T* to) {
  int at = 0;
  for (; at + kPieceWidth<T> <= count; at += kPieceWidth<T>) std::memcpy(to + at, from + at, 16);
  for (; at < count; at++) to[at] = from[at];
}

template <class V>
class PairsJob : public Job {
  using T = typename V::Scalar;

 public:
  explicit PairsJob(const Call& call) {
    const Operand &means = call.Required("means").WithShape({kAny, kAny}), &index = call.Required("index");
    classes_ = means.shape[0];
    Require(classes_ <= INT32_MAX && means.shape[1] > 0 && means.shape[1] < 1 << 15, "means", "has the wrong shape");
    features_ = int(means.shape[1]);
    index_ = index.As<int32_t>({kAny, 2});
    pairs_ = index.shape[0];
    uint32_t largest = 0;
    for (int64_t i = 0; i < 2 * pairs_; i++) largest = std::max(largest, uint32_t(index_[i]));
    Require(pairs_ == 0 || largest < classes_, "index", "names no class");
    fields_ = RecordSize<T>(features_);
    records_ = Scratch<T>(classes_ * fields_);
    means_ = means.As<T>({kAny, kAny});
    factors_ = call.Required("factors").As<T>({classes_, features_, features_});
    log_priors_ = call.Read<T>("log_priors", {classes_});
    for (int64_t c = 0; SharesRecords() && c < classes_; c++) Pack(c, &records_[c * fields_]);
  }

  int64_t NumTasks() const final { return int64_t(starts_.size()) - 1; }

  void Work(std::atomic<int64_t>& next_task) final {
    Tilted<V> tilted(features_);
    const Scratch<T> records(SharesRecords() ? 0 : 2 * V::kRows * fields_);
    for (int64_t task = next_task++; task < NumTasks(); task = next_task++) {
      StartTask(task);
      for (int64_t start = starts_[task]; start < starts_[task + 1]; start += V::kRows) {
        Run(tilted, {task, start, int(std::min<int64_t>(V::kRows, starts_[task + 1] - start)), records.data()});
      }
    }
  }

 protected:
  // The pairs that go in the lanes together. Any further lanes repeat the last.
  struct Tile {
    int64_t task, start;
    int count;
    // Room for their classes' records, unless those are shared.
    T* records;

    int64_t Pair(int lane) const { return start + std::min(lane, count - 1); }

    V Read(const T* values, T padding) const {
      V read = padding;
      if (count == V::kRows) {
        for (int i = 0; i < V::kVectors; i++) read.v[i] = bayes_jax::Load(values + start + i * kWidth<T>);
        return read;
      }
      CopyShort(values + start, count, reinterpret_cast<T*>(read.v));
      return read;
    }

    void Write(const V& written, T* values) const {
      if (!values) return;
      if (count < V::kRows) return CopyShort(reinterpret_cast<const T*>(written.v), count, values + start);
      for (int i = 0; i < V::kVectors; i++) Store(written.v[i], values + start + i * kWidth<T>);
    }
  };

  virtual void StartTask(int64_t /*task*/) {}
  virtual void Run(Tilted<V>& tilted, const Tile& tile) = 0;

  // The fewest pairs for a task, if each costs so many factorizations.
  int64_t LeastTask(int64_t factorizations) const {
    const int64_t size = features_ + 4;
    return (3 * kTaskWork / (factorizations * size * size * size * V::kRows) + 1) * V::kRows;
  }

  void CutEvenly(int64_t size) {
    while (starts_.back() < pairs_) starts_.push_back(std::min(starts_.back() + size, pairs_));
  }

  void Load(Tilted<V>& tilted, const Tile& tile) const {
    const T* records[2][V::kRows];
    for (int side = 0; side < 2; side++) {
      for (int lane = 0; lane < V::kRows; lane++) {
        const int64_t c = index_[2 * tile.Pair(lane) + side];
        if (lane >= tile.count) {
          records[side][lane] = records[side][lane - 1];
        } else {
          records[side][lane] =
              SharesRecords() ? &records_[c * fields_] : Pack(c, tile.records + (2 * lane + side) * fields_);
        }
      }
    }
    tilted.Load([&](int lane) BJ_LAMBDA { return records[0][lane]; },
                [&](int lane) BJ_LAMBDA { return records[1][lane]; });
  }

  int features_;
  int64_t classes_, pairs_, fields_;
  const int32_t* index_;
  Scratch<T> records_;
  // The first pair of each task, and then the number of pairs.
  std::vector<int64_t> starts_ = {0};

 private:
  // In a `vmap` over two classes, each is in one pair. The threads then pack the records as they go.
  bool SharesRecords() const { return pairs_ >= classes_; }

  const T* Pack(int64_t c, T* record) const {
    for (int i = 0; i < features_; i++) {
      record[RowStart(i)] = means_[c * features_ + i];
      CopyShort(factors_ + (c * features_ + i) * features_, i + 1, record + RowStart(i) + 1);
    }
    std::fill(record + RowStart(features_), record + fields_, T(0));
    if (log_priors_) record[RowStart(features_)] = log_priors_[c];
    return record;
  }

  const T *means_, *factors_, *log_priors_;
};

template <class V>
class ExponentsJob final : public PairsJob<V> {
  using T = typename V::Scalar;

 public:
  explicit ExponentsJob(const Call& call)
      : PairsJob<V>(call), betas_(call.Required("beta").As<T>({this->pairs_})), k_(call.Write<T>("k", {this->pairs_})) {
    this->CutEvenly(this->LeastTask(1));
  }

 private:
  void Run(Tilted<V>& tilted, const typename PairsJob<V>::Tile& tile) override {
    this->Load(tilted, tile);
    tile.Write(tilted.Factor(tile.Read(betas_, 0)), k_);
  }

  const T* betas_;
  T* k_;
};

// Minimizes the convex `β log_odds - k(β)` by Newton's method, within a bracket.
template <class V>
class BestBetasJob final : public PairsJob<V> {
  using T = typename V::Scalar;
  using Flags = typename V::Flags;
  static constexpr int kMaxSteps = 100;

 public:
  explicit BestBetasJob(const Call& call)
      : PairsJob<V>(call),
        log_odds_(call.Required("log_odds").As<T>({this->pairs_})),
        betas_(call.Write<T>("beta", {this->pairs_})),
        k_(call.Write<T>("k", {this->pairs_})),
        converged_(call.Write<bool>("converged", {this->pairs_})) {
    this->CutEvenly(this->LeastTask(6));
  }

 private:
  void Run(Tilted<V>& tilted, const typename PairsJob<V>::Tile& tile) override {
    this->Load(tilted, tile);
    const V log_odds = tile.Read(log_odds_, kInfinity<T>), zero = T(0), one = T(1);
    V beta = Where(IsFinite(log_odds), T(0.5), Where(log_odds > zero, zero, one)), k = zero;
    // An end that has not been tried lies outside the bracket.
    V below = T(-1), above = T(2), last_move = one, earlier_move = one;
    Flags done = zero > one;
    for (int step = 0; step < kMaxSteps && !All(done); step++) {
      const V here = tilted.Factor(beta);
      const auto [rise, curvature] = tilted.Derivatives();
      const V slope = log_odds - rise, newton = -slope / curvature, target = beta + newton;
      // A slope that overflows at an end points away from it.
      const Flags falls = (slope < zero) | ((beta == zero) & !IsNumber(slope));
      below = Where(falls, beta, below);
      above = Where(falls, above, beta);
      const V low = Max(below, zero), high = Min(above, one);
      const Flags is_flat = Abs(slope) <= T(4 * this->features_) * kEpsilon<T>;
      // Newton squares the error, so a move this small leaves one of about epsilon.
      const Flags is_near = Abs(newton) < std::sqrt(kEpsilon<T>) * Min(beta, one - beta);
      const Flags is_safe = (target > low) & (target < high) & (Abs(newton) <= Abs(earlier_move) * T(0.5));
      const Flags is_stuck = (high - low <= kEpsilon<T> * high) | !IsFinite(log_odds) | !IsFinite(here);
      const Flags stops = is_flat | is_near | is_stuck;
      // Classes that are equal to rounding stay at ½.
      const Flags moves = (is_safe | is_near) & !is_stuck & !(is_flat & (beta == T(0.5)));
      const V fallback = Where((target <= zero) & (below < zero), zero,
                               Where((target >= one) & (above > one), one, (low + high) * T(0.5)));
      const V next = Where(moves, target, Where(stops, beta, fallback)), move = next - beta;
      k = Where(done, k, Where(stops & moves, here + move * (rise - move * curvature * T(0.5)), here));
      beta = Where(done, beta, step + 1 < kMaxSteps ? next : Where(stops, next, beta));
      earlier_move = std::exchange(last_move, move);
      done = done | stops;
    }
    const Flags is_valid = IsNumber(k) & IsNumber(log_odds);
    tile.Write(NanUnless(is_valid, beta), betas_);
    tile.Write(NanUnless(is_valid, k), k_);
    const V converged = Where(done & is_valid, one, zero);
    for (int lane = 0; converged_ && lane < tile.count; lane++) converged_[tile.start + lane] = converged[lane] != 0;
  }

  const T* log_odds_;
  T *betas_, *k_;
  bool* converged_;
};

// Each task adds its pairs' gradients in order, into sums of its own. Those are then added in order too.
template <class V>
class SumsJob : public PairsJob<V> {
  using T = typename V::Scalar;
  typedef T Piece __attribute__((vector_size(16)));  // NOLINT(modernize-use-using)
  static constexpr int kSide = kPieceWidth<T>;
  // A large model gets fewer tasks, so that their sums take about this much, or a few times the factors.
  static constexpr int64_t kSumsBytes = 64 << 20, kMinTasks = 4, kMaxTasks = 16;
  // A task has at least this many pairs for each class whose sum an earlier task holds too.
  static constexpr int64_t kPairsPerCopy = 2;

 protected:
  using Tile = typename PairsJob<V>::Tile;
  using PairsJob<V>::classes_, PairsJob<V>::features_, PairsJob<V>::fields_, PairsJob<V>::index_, PairsJob<V>::pairs_;

  // The sums of the classes that one task touches, laid out as their records are from `offset` on.
  // One more record, past `size`, takes the lanes that do not count.
  struct Part {
    int64_t offset, size;
    Scratch<T> sums;
    // The sums count this many times in the result.
    T scale = 1;
  };

  explicit SumsJob(const Call& call)
      : PairsJob<V>(call),
        betas_(call.Required("beta").As<T>({pairs_})),
        of_betas_(call.Write<T>("rows.beta", {pairs_})),
        of_means_(call.Write<T>("parameters.means", {classes_, features_})),
        of_factors_(call.Write<T>("parameters.factors", {classes_, features_, features_})),
        of_log_priors_(call.Write<T>("parameters.log_priors", {classes_})) {
    const int64_t step = this->LeastTask(3);
    const int64_t tasks =
        std::clamp<int64_t>(kSumsBytes / ((classes_ + 1) * fields_ * int64_t{sizeof(T)}), kMinTasks, kMaxTasks);
    for (int64_t end = 0, classes_seen = 0; end < pairs_; this->starts_.push_back(end)) {
      // The last tasks are smaller, so that the threads finish together.
      const int64_t start = end, share = std::min(pairs_ / tasks, (pairs_ - start) / kMinTasks);
      int32_t first = int32_t(classes_), last = 0;
      do {
        const int64_t next = std::min(end + step, pairs_);
        for (int64_t i = 2 * end; i < 2 * next; i++) {
          first = std::min(first, index_[i]);
          last = std::max(last, index_[i]);
        }
        end = next;
      } while (end < pairs_ && end - start < std::max(share, kPairsPerCopy * (classes_seen - first)));
      classes_seen = std::max<int64_t>(classes_seen, last + 1);
      const int64_t size = (last + 1 - first) * fields_;
      parts_.push_back({first * fields_, size, Scratch<T>(size + fields_)});
    }
  }

  void StartTask(int64_t task) final { std::fill_n(parts_[task].sums.data(), parts_[task].size + fields_, T(0)); }

  // Adds the gradients that have replaced the records. A pair whose cotangent is 0 adds nothing.
  void Add(const Tilted<V>& tilted, const Tile& tile, const V& cotangents) {
    const Part& part = parts_[tile.task];
    for (int vector = 0, first = 0; first < tile.count; vector++, first += kWidth<T>) {
      for (int side = 0; side < 2; side++) {
        T* sums[kWidth<T>];
        bool is_one_class = true;
        for (int lane = 0; lane < kWidth<T>; lane++) {
          const int64_t at = index_[2 * tile.Pair(first + lane) + side] * fields_ - part.offset;
          sums[lane] = &part.sums[cotangents[first + lane] == 0 ? part.size : at];
          is_one_class &= sums[lane] == sums[0];
        }
        const V* gradients = tilted.Record(side);
        is_one_class ? AddLanes<true>(gradients, vector, sums) : AddLanes<false>(gradients, vector, sums);
      }
    }
  }

  void WriteSums() {
    // No thread reads the records any more.
    T* totals = this->records_.data();
    std::fill_n(totals, classes_ * fields_, T(0));
    for (const Part& part : parts_) {
      const T *sums = part.sums.data(), scale = part.scale;
      T* total = totals + part.offset;
      for (int64_t at = 0; at < part.size; at += kSide) AddPiece(PieceAt(sums + at) * scale, total + at);
    }
    if (of_factors_) std::fill_n(of_factors_, classes_ * features_ * features_, T(0));
    for (int64_t c = 0, row = 0; c < classes_; c++) {
      if (of_log_priors_) of_log_priors_[c] = totals[c * fields_ + RowStart(features_)];
      for (int i = 0; i < features_; i++, row++) {
        const T* total = totals + c * fields_ + RowStart(i);
        if (of_means_) of_means_[row] = total[0];
        if (of_factors_) CopyShort(total + 1, i + 1, of_factors_ + row * features_);
      }
    }
  }

  const T* betas_;
  T* of_betas_;
  std::vector<Part> parts_;

 private:
  static BJ_INLINE Piece PieceAt(const void* from, int place = 0) {
    Piece piece;
    std::memcpy(&piece, static_cast<const char*>(from) + place * sizeof piece, sizeof piece);
    return piece;
  }

  static BJ_INLINE void AddPiece(Piece term, T* to) {
    term += PieceAt(to);
    std::memcpy(to, &term, sizeof term);
  }

  // Lanes of one class are added up first, or each addition to memory would wait for the last.
  template <bool kIsOneClass>
  void AddLanes(const V* gradients, int vector, T* const (&sums)[kWidth<T>]) const {
    for (int64_t field = 0, end = fields_; field < end; field += kSide) {
      Vector<T> square[kSide];
      Unrolled<kSide>([&](auto i) BJ_LAMBDA { square[i] = gradients[field + i].v[vector]; });
      TransposeSquares<T>(square);
      if constexpr (kIsOneClass) {
        Unrolled<kSide - 1>([&](auto i) BJ_LAMBDA { square[0] += square[i + 1]; });
        Piece total = PieceAt(square);
        BJ_UNROLL for (int piece = 1; piece < kPieces; piece++) total += PieceAt(square, piece);
        AddPiece(total, sums[0] + field);
      } else {
        Unrolled<kWidth<T>>(
            [&](auto lane) BJ_LAMBDA { AddPiece(PieceAt(&square[lane % kSide], lane / kSide), sums[lane] + field); });
      }
    }
  }

  T *of_means_, *of_factors_, *of_log_priors_;
};

template <class V>
class GradientJob final : public SumsJob<V> {
  using T = typename V::Scalar;

 public:
  explicit GradientJob(const Call& call)
      : SumsJob<V>(call), cotangents_(call.Required("cotangents").As<T>({this->pairs_})) {}

  void Finish() override { this->WriteSums(); }

 private:
  void Run(Tilted<V>& tilted, const typename SumsJob<V>::Tile& tile) override {
    const V cotangents = tile.Read(cotangents_, 0);
    // Distant pairs have no share in a sum of bounds, and most pairs have none in the largest bound.
    if (All(cotangents == T(0))) return tile.Write(T(0), this->of_betas_);
    this->Load(tilted, tile);
    const V k = tilted.Factor(tile.Read(this->betas_, 0));
    const V of_betas = tilted.Differentiate(NanUnless(IsNumber(k), cotangents));
    tile.Write(Where(cotangents == T(0), T(0), of_betas), this->of_betas_);
    this->Add(tilted, tile, cotangents);
  }

  const T* cotangents_;
};

// `ln Σ P₀^β P₁^(1-β) exp(-k)` with its gradient, for which each pair is factored once.
//
// A pair's cotangent is its share of the sum, which is not known yet. So each task sums in a unit of its own,
// and makes that larger whenever a term exceeds it.
template <class V>
class UnionJob final : public SumsJob<V> {
  using T = typename V::Scalar;
  using Tile = typename SumsJob<V>::Tile;
  // The logarithm of a new unit lies this far above the term that called for it, so that it seldom changes.
  static constexpr T kHeadroom = 4;

 public:
  explicit UnionJob(const Call& call)
      : SumsJob<V>(call), log_sum_(call.Write<T>("log_sum", {})), tallies_(this->parts_.size()) {
    Require(log_sum_ && this->of_betas_, "an output", "is missing");
  }

  void Finish() override {
    T top = std::numeric_limits<T>::lowest();
    for (const Tally& tally : tallies_) top = std::max(top, tally.log_unit);
    double total = 0;
    for (const Tally& tally : tallies_) {
      const double scale = std::exp(tally.log_unit - top);
      for (int lane = 0; lane < V::kRows; lane++) total += scale * tally.totals[lane];
    }
    *log_sum_ = T(top + std::log(total));
    for (int64_t task = 0; task < this->NumTasks(); task++) {
      const T scale = total == 0 ? 0 : T(std::exp(tallies_[task].log_unit - top) / total);
      this->parts_[task].scale = scale;
      Scale(this->of_betas_ + this->starts_[task], this->starts_[task + 1] - this->starts_[task], scale);
    }
    this->WriteSums();
  }

 private:
  struct alignas(kCacheLine) Tally {
    T log_unit = std::numeric_limits<T>::lowest();
    V totals = T(0);
  };

  void Run(Tilted<V>& tilted, const Tile& tile) override {
    this->Load(tilted, tile);
    V &first = tilted.Record(0)[RowStart(this->features_)], &second = tilted.Record(1)[RowStart(this->features_)];
    const V beta = tile.Read(this->betas_, 0), complement = T(1) - beta;
    const V log_odds = Where(first == -kInfinity<T>, T(0), first) - Where(second == -kInfinity<T>, T(0), second);
    const V log_weights =
        Where(beta == T(0), T(0), beta * first) + Where(complement == T(0), T(0), complement * second);
    const V terms = Where(Counts(tile), log_weights, -kInfinity<T>) - tilted.Factor(beta);
    Tally& tally = tallies_[tile.task];
    if (!All(!(terms > tally.log_unit))) RaiseUnit(tile, terms);
    const V shares = NanUnless(IsNumber(terms), ExpOfNegative(terms - tally.log_unit));
    if (All(shares == T(0))) return tile.Write(T(0), this->of_betas_);
    const V of_betas = MultiplyAdd(shares, log_odds, tilted.Differentiate(-shares));
    tile.Write(Where(shares == T(0), T(0), of_betas), this->of_betas_);
    tally.totals = tally.totals + shares;
    first = shares * beta;
    second = shares * complement;
    this->Add(tilted, tile, shares);
  }

  // A pair of one class with itself is padding.
  typename V::Flags Counts(const Tile& tile) const {
    typename V::Flags counts;
    auto* flags = reinterpret_cast<typename Simd<T>::Int*>(counts.v);
    const int32_t* classes = this->index_ + 2 * tile.start;
    const auto differ = [&](int64_t lane) BJ_LAMBDA { return classes[2 * lane] != classes[2 * lane + 1]; };
    if (tile.count == V::kRows) {
      for (int lane = 0; lane < V::kRows; lane++) flags[lane] = -int(differ(lane));
    } else {
      for (int lane = 0; lane < V::kRows; lane++) flags[lane] = -int(lane < tile.count && differ(lane));
    }
    return counts;
  }

  void RaiseUnit(const Tile& tile, const V& terms) {
    Tally& tally = tallies_[tile.task];
    T log_unit = tally.log_unit;
    for (int lane = 0; lane < tile.count; lane++) log_unit = std::max(log_unit, terms[lane] + kHeadroom);
    const T scale = std::exp(std::exchange(tally.log_unit, log_unit) - log_unit);
    if (All(tally.totals == T(0))) return;
    tally.totals = tally.totals * scale;
    Scale(this->of_betas_ + this->starts_[tile.task], tile.start - this->starts_[tile.task], scale);
    Scale(this->parts_[tile.task].sums.data(), this->parts_[tile.task].size, scale);
  }

  static void Scale(T* values, int64_t count, T scale) {
    for (int64_t i = 0; i < count; i++) values[i] *= scale;
  }

  T* log_sum_;
  std::vector<Tally> tallies_;
};

template <class V>
std::unique_ptr<Job> MakeJobOf(const Call& call) {
  if (call.operation == "pair_exponents") return std::make_unique<ExponentsJob<V>>(call);
  if (call.operation == "pair_exponents_vjp") return std::make_unique<GradientJob<V>>(call);
  if (call.operation == "pair_union") return std::make_unique<UnionJob<V>>(call);
  Require(call.operation == "pair_best_betas", call.operation, "is no operation");
  return std::make_unique<BestBetasJob<V>>(call);
}

template <class T>
std::unique_ptr<Job> MakeJobIn(const Call& call) {
  const int64_t features = call.Required("means").WithShape({kAny, kAny}).shape[1];
  return features <= kMaxNarrowFeatures ? MakeJobOf<Lanes<T, 2>>(call) : MakeJobOf<Lanes<T, 1>>(call);
}

}  // namespace

std::unique_ptr<Job> MakePairsJob(const Call& call) {
  return call.Has("float64") ? MakeJobIn<double>(call) : MakeJobIn<float>(call);
}

}  // namespace bayes_jax
