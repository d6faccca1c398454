#include "core/predict/predictor.h"

#include "core/conv_pool/forward.h"

namespace fastcnn {
namespace {

// A task ends at whichever comes first: about 0.1 ms of work.
constexpr int64_t kTextsPerTask = 48, kCharactersPerTask = 2048;

FrozenLayout layout_of(const Predictor::Model& model) {
  std::vector<int64_t> sizes{model.dim, model.classes};
  for (const auto& layer : model.layers) {
    sizes.insert(sizes.end(), {layer.count, layer.width, layer.left, layer.right});
  }
  return {sizes.data(), int64_t(sizes.size())};
}

Embeddings as_embeddings(const float* table, int64_t rows, int64_t dim) {
  const int64_t row_bytes = dim * sizeof(float);
  return {reinterpret_cast<const char*>(table), nullptr, Storage::native, rows, dim, row_bytes};
}

}  // namespace

Predictor::Predictor(Level level, Model model, int64_t memory_budget)
    : one_thread_{level, Threads(1)},
      model_(std::move(model)),
      layout_(layout_of(model_)),
      packed_(layout_.packed_size() * sizeof(float)),
      table_(model_.vocabulary_size + 1,
             std::min<int64_t>(model_.vocabulary_size, memory_budget / (layout_.row_size * 4)) + 1,
             layout_.row_size * sizeof(float)) {
  frozen_pack(one_thread_, layout_, model_.layers, model_.class_weight, model_.class_bias,
              packed_.as<float>());
  // The zero vector takes the first row, under an id that no token has.
  std::vector<float> row(layout_.row_size);
  frozen_tabulate(one_thread_, layout_, packed_.as<float>(), as_embeddings(nullptr, 0, model_.dim),
                  nullptr, 0, Storage::native, row.data());
  table_.add(model_.vocabulary_size, row.data());
}

Rows<float> Predictor::vectors(const Context& context, const std::vector<int64_t>& ids) const {
  if (const auto* table = std::get_if<const float*>(&model_.vectors)) {
    return {context, as_embeddings(*table, model_.vocabulary_size, model_.dim), ids};
  }
  Rows<float> rows;
  rows.copies = Scratch(ids.size() * model_.dim * sizeof(float));
  for (size_t i = 0; i < ids.size(); ++i) {
    float* vector = rows.copies.as<float>() + i * model_.dim;
    std::get<CompressedTable>(model_.vectors).decode(ids[i], vector);
    rows.pointers.push_back(vector);
  }
  return rows;
}

Predictor::Outcome Predictor::score(const TextView* texts, int64_t count, bool needs_composing,
                                    float* logits) const {
  const int64_t limit = model_.max_length, margin = layout_.widest;
  int64_t longest = 0, most_ids = 0;
  for (int64_t i = 0; i < count; ++i) {
    longest = std::max(longest, std::min(texts[i].size, limit + 1));
    most_ids += std::min(texts[i].size + margin, limit);
  }
  std::vector<int32_t> tokens;
  tokens.reserve(longest);
  const Scratch ids(most_ids * sizeof(int64_t));
  int64_t* next = ids.as<int64_t>();
  std::vector<FrozenText> padded(count);
  Outcome outcome;
  for (int64_t i = 0; i < count; ++i) {
    tokens.clear();
    // One token more than the limit shows that a text is cut.
    if (!model_.lexicon->split(texts[i], limit + 1, needs_composing, tokens)) {
      outcome.refused.push_back(i);
    }
    outcome.cut += int64_t(tokens.size()) > limit;
    // Once the widest filter fits in the padding, more of it adds no new window.
    const int64_t size = std::min<int64_t>(tokens.size(), limit);
    const int64_t length = std::min(size + margin, limit);
    model_.pairs->merge(tokens.data(), size, next);
    std::fill(next + size, next + length, 0);
    padded[i] = {std::exchange(next, next + length), length, length};
  }
  const FrozenTable table{packed_.as<float>(), table_.rows(), Storage::native, table_.row_of(), 0};
  frozen_logits(one_thread_, layout_, table, *this, model_.vocabulary_size, padded, logits);
  for (int64_t i = 0; i < count; ++i) {
    model_.linear.apply(padded[i].ids, padded[i].length, logits + i * model_.classes);
  }
  return outcome;
}

Predictor::Outcome Predictor::logits(const std::vector<TextView>& texts, bool needs_composing,
                                     Threads threads, float* logits) const {
  if (texts.size() == 1) return score(texts.data(), 1, needs_composing, logits);
  std::vector<int64_t> starts{0};  // each task's first text, and then the end
  for (int64_t i = 0, characters = 0, count = texts.size(); i < count;) {
    characters += texts[i++].size;
    if (i == count || i - starts.back() == kTextsPerTask || characters >= kCharactersPerTask) {
      starts.push_back(i);
      characters = 0;
    }
  }
  std::vector<Outcome> outcomes(starts.size() - 1);
  threads.run_tasks(outcomes.size(), [&](int64_t task) {
    const int64_t first = starts[task];
    outcomes[task] = score(&texts[first], starts[task + 1] - first, needs_composing,
                           logits + first * model_.classes);
  });
  Outcome total;
  for (size_t task = 0; task < outcomes.size(); ++task) {
    total.cut += outcomes[task].cut;
    for (const int64_t i : outcomes[task].refused) total.refused.push_back(starts[task] + i);
  }
  return total;
}

void Predictor::winning_windows(const int32_t* ids, int64_t texts, int64_t length, float* logits,
                                float* features, int32_t* windows) const {
  // The batch is rewritten over a table of just its own ids, since only those need decoding.
  std::vector<int64_t> slots(ids, ids + texts * length);
  check_ids(slots.data(), slots.size(), model_.vocabulary_size);
  Slots distinct(slots.size(), model_.vocabulary_size);
  for (int64_t& id : slots) id = distinct.of(id);
  const Rows<float> rows = vectors(one_thread_, distinct.ids());
  std::vector<float> table;
  for (const float* row : rows.pointers) table.insert(table.end(), row, row + model_.dim);
  const Embeddings embeddings = as_embeddings(table.data(), rows.pointers.size(), model_.dim);
  conv_pool_forward<float>(one_thread_, Texts(embeddings, slots.data(), nullptr, texts, length),
                           model_.layers, features, windows);
  frozen_classify(one_thread_, layout_, packed_.as<float>(), features, texts, logits);
  for (int64_t i = 0; i < texts; ++i) {
    model_.linear.apply(ids + i * length, length, logits + i * model_.classes);
  }
}

}  // namespace fastcnn
