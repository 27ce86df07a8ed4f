#include "lm/models/kv_layout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

namespace taut::lm {

KvLayout plan_kv_layout(const ModelSpec& model) {
  KvLayout layout;
  std::vector<const Attention*> attentions;
  std::map<std::pair<int, HeadShape>, std::vector<std::size_t>, std::greater<>> layers_by_kind;
  for (const Sublayer& sublayer : model.sublayers) {
    layout.spec.state_size += count_state_floats(sublayer);
    const auto* attention = std::get_if<Attention>(&sublayer.body);
    if (attention == nullptr) continue;
    if (!attention->kv_source) layers_by_kind[{attention->window, attention->heads}].push_back(attentions.size());
    attentions.push_back(attention);
  }
  // In key elements for each token.
  const auto get_width = [](HeadShape heads) { return std::int64_t{heads.kv_head_count} * heads.head_dim; };
  std::int64_t group_width = 0;
  std::int64_t max_layer_width = 0;
  for (const auto& [kind, layers] : layers_by_kind) {
    group_width = std::gcd(group_width, get_width(kind.second) * std::ssize(layers));
    max_layer_width = std::max(max_layer_width, get_width(kind.second));
  }
  group_width = std::max(group_width, max_layer_width);

  std::vector<KvGroup>& groups = layout.spec.groups;
  layout.layers.resize(attentions.size());
  for (const auto& [kind, layers] : layers_by_kind) {
    const std::int64_t max_layer_count = std::max<std::int64_t>(group_width / get_width(kind.second), 1);
    for (int index = 0; index < std::ssize(layers); ++index) {
      if (index % max_layer_count == 0) groups.push_back({kind.first, kind.second, 0});
      layout.layers[layers[index]] = {layout.spec.get_group_count() - 1, groups.back().layer_count++};
    }
  }
  for (std::size_t index = 0; index < attentions.size(); ++index) {
    if (const auto source = attentions[index]->kv_source) layout.layers[index] = layout.layers[*source];
  }
  layout.spec.hidden_size = model.hidden_size;
  return layout;
}

}  // namespace taut::lm
