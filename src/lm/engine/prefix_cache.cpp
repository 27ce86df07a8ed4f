#include "lm/engine/prefix_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace taut::lm {
namespace {

int count_common_keys(std::span<const TokenCacheKey> a, std::span<const TokenCacheKey> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace

/// Recursive destructors would overflow the stack on a long context.
PrefixCache::~PrefixCache() {
  const std::vector<Node*> nodes = list_nodes();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) (*node)->children.clear();
}

int PrefixCache::count_matching_keys(const Node& node, const PrefixQuery& query) {
  if (!node.is_visible_to(*query.salt)) return 0;
  int count = count_common_keys(node.keys, query.keys.subspan(node.first_position));
  if (!query.boundaries || node.is_pinned() || count == kBlockTokens) return count;
  while (count > 0 && !node.match_ends[count - 1] &&
         !std::ranges::binary_search(*query.boundaries, node.first_position + count)) {
    --count;
  }
  return count;
}

bool PrefixCache::has_window_blocks(std::span<const BlockId> block_table, int token_count) const {
  const std::size_t end = ceil_div(token_count, kBlockTokens);
  for (std::size_t group = 0; group < windows_.size(); ++group) {
    const std::size_t first = std::max(token_count + 1 - windows_[group], 0) / kBlockTokens;
    for (std::size_t index = first; index < end; ++index) {
      if (block_table[index * windows_.size() + group] == kNoBlock) return false;
    }
  }
  return true;
}

PrefixMatch PrefixCache::match_prefix(const PrefixQuery& query) {
  const int key_count = static_cast<int>(query.keys.size());
  PrefixMatch match;
  CachedSnapshot* snapshot = nullptr;
  Node* snapshot_node = nullptr;
  ++clock_;
  for (const Node* parent = &root_; parent != nullptr && match.token_count < key_count;) {
    Node* best = nullptr;
    int best_count = 0;
    for (const auto& child : parent->children) {
      int count = count_matching_keys(*child, query);
      // Without its hidden state, the last token has to be computed again.
      const bool has_hidden_state = child->hidden_state_length == count && child->blocks[0] != kNoBlock;
      if (match.token_count + count == key_count && !has_hidden_state) --count;
      for (CachedSnapshot& candidate : child->snapshots) {
        if (candidate.token_count > match.token_count + count) continue;
        if (snapshot != nullptr && candidate.token_count <= snapshot->token_count) continue;
        snapshot = &candidate;
        snapshot_node = child.get();
      }
      if (count > best_count) {
        best = child.get();
        best_count = count;
      }
    }
    if (best == nullptr) break;
    best->last_use = clock_;
    match.token_count += best_count;
    match.block_table.insert(match.block_table.end(), best->blocks.begin(), best->blocks.end());
    parent = best_count == kBlockTokens ? best : nullptr;
  }
  if (is_recurrent_) match.common_count = std::exchange(match.token_count, 0);
  if (snapshot != nullptr) {
    snapshot->last_use = snapshot_node->last_use = clock_;
    match.token_count = snapshot->token_count;
    match.block_table.resize(snapshot_node->first_position / kBlockTokens * windows_.size());
    match.block_table.insert(match.block_table.end(), snapshot_node->blocks.begin(), snapshot_node->blocks.end());
  }
  while (!has_window_blocks(match.block_table, match.token_count)) {
    match.token_count = is_recurrent_ ? 0 : (match.token_count - 1) / kBlockTokens * kBlockTokens;
  }
  if (snapshot != nullptr && match.token_count > 0) match.state = snapshot->state;
  match.block_table.resize(ceil_div(match.token_count, kBlockTokens) * windows_.size());
  return match;
}

void PrefixCache::replace_blocks(Node& node, std::span<const BlockId> blocks) {
  for (std::size_t group = 0; group < blocks.size(); ++group) {
    if (blocks[group] == kNoBlock || blocks[group] == node.blocks[group]) continue;
    pool_.release_block(node.blocks[group]);
    pool_.retain_block(node.blocks[group] = blocks[group]);
    if (group == 0) node.hidden_state_length = 0;
  }
}

void PrefixCache::insert_snapshot(Node& node, const CachedSnapshot& snapshot) {
  const auto existing = std::ranges::find(node.snapshots, snapshot.token_count, &Snapshot::token_count);
  if (existing != node.snapshots.end() && existing->is_pinned) return;
  states_.retain_block(snapshot.state);
  if (existing == node.snapshots.end()) return node.snapshots.push_back(snapshot);
  states_.release_block(existing->state);
  *existing = snapshot;
}

/// Returns null if the entry's last tokens are redundant.
PrefixCache::Node* PrefixCache::insert_node(Node& parent, const PrefixEntry& entry) {
  const int first = parent.first_position + kBlockTokens;
  const int key_count = std::min(static_cast<int>(entry.keys.size()) - first, kBlockTokens);
  const auto keys = entry.keys.subspan(first, key_count);
  const auto blocks = entry.block_table.subspan(first / kBlockTokens * windows_.size(), windows_.size());
  const int prompt_key_count = entry.prompt_length - first;
  const bool has_prompt_end = prompt_key_count > 0 && prompt_key_count <= key_count;

  Node* node = nullptr;
  std::vector<Node*> shorter_leaves;
  for (const auto& child : parent.children) {
    if (!child->is_visible_to(*entry.salt)) continue;
    const int common_count = count_common_keys(child->keys, keys);
    const int child_count = static_cast<int>(child->keys.size());
    if (common_count == key_count && child_count == key_count) {
      node = child.get();
    } else if (common_count == key_count && !has_prompt_end && prompt_key_count > 0 && !is_recurrent_) {
      return nullptr;
    } else if (common_count == child_count && !child->is_pinned()) {
      shorter_leaves.push_back(child.get());
    }
  }
  const auto insert_snapshots = [&] {
    for (const Snapshot& snapshot : entry.snapshots) {
      if (snapshot.token_count <= first || snapshot.token_count > first + key_count) continue;
      insert_snapshot(*node, {snapshot, clock_, entry.is_pinned});
    }
  };
  if (node != nullptr && node->is_pinned()) {
    if (entry.is_pinned) insert_snapshots();  // Another's would show across salts where its prompt ended.
    return node;
  }
  if (node == nullptr) {
    node = parent.children.emplace_back(std::make_unique<Node>()).get();
    node->parent = &parent;
    node->first_position = first;
    token_count_ += key_count;
    node->keys.assign(keys.begin(), keys.end());
    node->blocks.assign(windows_.size(), kNoBlock);
    if (!entry.is_pinned) node->salt = entry.salt;
  }
  replace_blocks(*node, blocks);
  if (has_prompt_end && entry.has_hidden_state && blocks[0] != kNoBlock) node->hidden_state_length = prompt_key_count;
  for (int index = std::max(prompt_key_count - 1, 0); index < key_count; ++index) node->match_ends.set(index);
  for (Node* leaf : shorter_leaves) {
    node->match_ends |= leaf->match_ends;
    for (const CachedSnapshot& snapshot : leaf->snapshots) insert_snapshot(*node, snapshot);
    remove_leaf(*leaf);
  }
  insert_snapshots();
  return node;
}

void PrefixCache::insert_prefix(const PrefixEntry& entry) {
  ++clock_;
  for (Node* node = &root_; node != nullptr && node->first_position + kBlockTokens < std::ssize(entry.keys);) {
    node = insert_node(*node, entry);
    if (node != nullptr) node->last_use = clock_;
  }
}

std::vector<PrefixCache::Node*> PrefixCache::list_nodes() {
  std::vector<Node*> nodes{&root_};
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    for (const auto& child : nodes[index]->children) nodes.push_back(child.get());
  }
  return nodes;
}

void PrefixCache::remove_leaf(Node& leaf) {
  token_count_ -= static_cast<int>(leaf.keys.size());
  for (BlockId& block : leaf.blocks) pool_.release_block(block);
  for (Snapshot& snapshot : leaf.snapshots) states_.release_block(snapshot.state);
  std::erase_if(leaf.parent->children, [address = &leaf](const auto& child) { return child.get() == address; });
}

int PrefixCache::count_evictable_blocks() {
  int count = 0;
  for (const Node* node : list_nodes()) {
    if (node->is_pinned()) continue;
    for (const BlockId block : node->blocks) count += pool_.get_reference_count(block) == 1 ? 1 : 0;
  }
  return count;
}

void PrefixCache::evict_window_blocks(std::span<Node* const> nodes, int free_count) {
  std::vector<Node*> candidates;
  for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
    Node& node = **next;
    node.nearest_leaf_end = node.children.empty() ? node.first_position + static_cast<int>(node.keys.size())
                                                  : std::numeric_limits<int>::max();
    for (const auto& child : node.children) {
      node.nearest_leaf_end = std::min(node.nearest_leaf_end, child->nearest_leaf_end);
    }
    if (!node.is_pinned()) candidates.push_back(&node);
  }
  std::ranges::sort(candidates, {}, [](const Node* node) { return std::pair(node->last_use, node->first_position); });
  for (Node* node : candidates) {
    for (std::size_t group = 0; group < windows_.size(); ++group) {
      if (pool_.get_free_count() >= free_count) return;
      const bool is_behind_window = node->first_position + kBlockTokens <= node->nearest_leaf_end + 1 - windows_[group];
      if (is_behind_window && pool_.get_reference_count(node->blocks[group]) == 1) {
        pool_.release_block(node->blocks[group]);
      }
    }
  }
}

void PrefixCache::evict_blocks(int free_count) {
  const std::vector<Node*> nodes = list_nodes();
  if (windows_.back() < kMaxContext) evict_window_blocks(nodes, free_count);

  const auto is_newer = [](const Node* a, const Node* b) { return a->last_use > b->last_use; };
  std::priority_queue<Node*, std::vector<Node*>, decltype(is_newer)> leaves(is_newer);
  const auto add_if_evictable = [&](Node* node) {
    const auto is_shared = [this](BlockId block) { return pool_.get_reference_count(block) > 1; };
    if (node->children.empty() && !node->is_pinned() && std::ranges::none_of(node->blocks, is_shared)) {
      leaves.push(node);
    }
  };
  std::ranges::for_each(nodes, add_if_evictable);
  while (pool_.get_free_count() < free_count && !leaves.empty()) {
    Node* leaf = leaves.top();
    Node* parent = leaf->parent;
    leaves.pop();
    remove_leaf(*leaf);
    add_if_evictable(parent);
  }
}

void PrefixCache::evict_snapshot() {
  Node* owner = nullptr;
  CachedSnapshot* oldest = nullptr;
  for (Node* node : list_nodes()) {
    for (CachedSnapshot& snapshot : node->snapshots) {
      if (snapshot.is_pinned || states_.get_reference_count(snapshot.state) > 1) continue;
      if (oldest != nullptr && snapshot.last_use >= oldest->last_use) continue;
      oldest = &snapshot;
      owner = node;
    }
  }
  if (oldest == nullptr) return;
  states_.release_block(oldest->state);
  owner->snapshots.erase(owner->snapshots.begin() + (oldest - owner->snapshots.data()));
}

void PrefixCache::remove_unpinned_prefixes() {
  const std::vector<Node*> nodes = list_nodes();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!(*node)->is_pinned()) remove_leaf(**node);
  }
}

}  // namespace taut::lm
