#include "core/train/batch_table.h"

#include <numeric>

namespace fastcnn {
namespace {

constexpr int64_t kRowsPerTask = 128;
constexpr int64_t kRowsPrefetched = 4;  // the whole table is far larger than the caches

void prefetch_row(const float* row, int64_t dim) {
  for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(row + d);
}

// In separate sums, which the compiler turns into vectors.
float sum_of_squares(const float* values, int64_t count) {
  constexpr int kSums = 16;
  float sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int lane = 0; lane < kSums; ++lane) sums[lane] += values[i + lane] * values[i + lane];
  }
  for (; i < count; ++i) sums[0] += values[i] * values[i];
  return std::accumulate(sums, sums + kSums, 0.0f);
}

}  // namespace

template <class Body>
void BatchTable::run_rows(int64_t count, const Body& body) const {
  context_.threads.for_work(count * whole_.dim).run_ranges(count, kRowsPerTask, body);
}

void BatchTable::gather(const int32_t* ids, int64_t texts, int64_t length) {
  slots_.assign(ids, ids + texts * length);
  check_ids(slots_.data(), slots_.size(), whole_.size);
  texts_ = texts, length_ = length;
  gradients_.clear();

  Slots distinct(2 * slots_.size() + 1, whole_.size);
  distinct.of(kPadding);
  for (int64_t& slot : slots_) slot = distinct.of(slot);
  const std::vector<int64_t> present = distinct.ids();
  vector_count_ = present.size();
  next_pair_.assign(2 * vector_count_, -1);
  for (int32_t slot = 0; slot < vector_count_; ++slot) {
    const int64_t first = whole_.first_tokens[present[slot]];
    if (first == present[slot]) continue;
    next_pair_[slot] = std::exchange(next_pair_[distinct.of(first)], slot);
  }
  ids_ = distinct.ids();

  const int64_t dim = whole_.dim;
  vectors_ = Scratch(vector_count_ * dim * sizeof(float));
  const auto add_terms = context_.kernels<float>().add_terms;
  run_rows(vector_count_, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      prefetch_row(whole_.rows + ids_[std::min(slot + kRowsPrefetched, end - 1)] * dim, dim);
      const int64_t id = ids_[slot], first = whole_.first_tokens[id];
      Term<float> terms[3] = {{whole_.rows + id * dim, 1}};
      int64_t count = 1;
      if (first != id) terms[count++] = {whole_.rows + first * dim, 1};
      if (whole_.static_rows) terms[count++] = {whole_.static_rows + first * dim, 1};
      add_terms(terms, count, 0, dim, true, vectors_.as<float>() + slot * dim);
    }
  });
}

Texts BatchTable::texts() const {
  const int64_t row_bytes = whole_.dim * sizeof(float);
  const Embeddings small{vectors_.as<char>(), nullptr,    Storage::native,
                         vector_count_,       whole_.dim, row_bytes};
  return {small, slots_.data(), nullptr, texts_, length_};
}

float* BatchTable::add_gradient() {
  return gradients_.emplace_back(vector_count_ * whole_.dim * sizeof(float)).as<float>();
}

void BatchTable::move_along_gradient(float size) {
  if (gradients_.empty()) throw std::logic_error("there is no gradient to move along");
  const float* gradient = gradients_.back().as<float>();
  const int64_t dim = whole_.dim;
  std::vector<float> squares(ceil_div(vector_count_, kRowsPerTask));
  run_rows(vector_count_, [&](int64_t begin, int64_t end) {
    squares[begin / kRowsPerTask] = sum_of_squares(gradient + begin * dim, (end - begin) * dim);
  });
  const double norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  const Term<float> move(gradient, size / (norm + 1e-12));
  const auto add_terms = context_.kernels<float>().add_terms;
  run_rows(vector_count_, [&](int64_t begin, int64_t end) {
    add_terms(&move, 1, begin * dim, (end - begin) * dim, false,
              vectors_.as<float>() + begin * dim);
  });
}

void BatchTable::adagrad(float rate) const {
  if (!whole_.squares) return;
  const int64_t dim = whole_.dim;
  const auto add_terms = context_.kernels<float>().add_terms;
  run_rows(ids_.size(), [&](int64_t begin, int64_t end) {
    std::vector<float> gradient(dim);
    std::vector<Term<float>> terms;
    const auto include = [&](int64_t slot) {
      for (const Scratch& pass : gradients_) terms.emplace_back(pass.as<float>() + slot * dim, 1);
    };
    for (int64_t slot = std::max(begin, kPadding + 1); slot < end; ++slot) {
      prefetch_row(whole_.rows + ids_[std::min(slot + kRowsPrefetched, end - 1)] * dim, dim);
      const int64_t id = ids_[slot];
      terms.clear();
      if (slot < vector_count_) include(slot);
      if (whole_.first_tokens[id] == id) {
        for (int32_t pair = next_pair_[slot]; pair >= 0; pair = next_pair_[pair]) include(pair);
      }
      add_terms(terms.data(), terms.size(), 0, dim, true, gradient.data());
      whole_.squares[id] += sum_of_squares(gradient.data(), dim) / dim;
      const Term<float> move(gradient.data(), -rate / (std::sqrt(whole_.squares[id]) + 1e-10f));
      add_terms(&move, 1, 0, dim, false, whole_.rows + id * dim);
    }
  });
}

}  // namespace fastcnn
