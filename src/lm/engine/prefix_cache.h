#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lm/engine/block_pool.h"

namespace taut::lm {

/// All that a token adds to what its keys and values depend on.
struct TokenCacheKey {
  Token token = 0;
  Position position{};
  std::uint64_t embedding_hash = 0;

  bool operator==(const TokenCacheKey&) const = default;
};

struct PrefixQuery {
  std::span<const TokenCacheKey> keys;
  std::shared_ptr<const std::string> salt;  ///< Not null.
  /// GenerateOptions::cache_boundaries, in ascending order.
  std::optional<std::span<const int>> boundaries{};
};

/// The recurrent state after the first `token_count` tokens of a sequence.
struct Snapshot {
  int token_count = 0;
  StateId state = kNoState;
};

struct PrefixMatch {
  /// Equals the number of keys only if the last block holds the final hidden state of the last token.
  int token_count = 0;
  std::vector<BlockId> block_table;
  // With recurrent layers, a match ends at a snapshot.
  StateId state = kNoState;
  int common_count = 0;  ///< How many tokens would match without that limit.
};

struct PrefixEntry {
  std::span<const TokenCacheKey> keys;
  std::span<const BlockId> block_table;
  std::shared_ptr<const std::string> salt;
  int prompt_length = 0;
  /// Whether the block of the last prompt token holds that token's final hidden state.
  bool has_hidden_state = false;
  /// Pinned entries are never evicted, and match every salt. They are inserted before any other.
  bool is_pinned = false;
  std::span<const Snapshot> snapshots{};
};

/// A prefix tree of computed tokens, with a node for each block index. Only a leaf can have fewer than kBlockTokens
/// tokens. Nodes hold a reference to their blocks, and nothing refers to a node between calls.
class PrefixCache {
 public:
  /// `states` has no entry unless the model has recurrent layers.
  PrefixCache(BlockPool& pool, BlockPool& states, std::vector<int> group_windows)
      : pool_(pool), states_(states), is_recurrent_(states.get_free_count() > 0), windows_(std::move(group_windows)) {}
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache();

  /// The longest prefix for which every block that the next token attends to is present.
  PrefixMatch match_prefix(const PrefixQuery& query);
  /// The entry's blocks replace those of equal tokens, so that a repeated request reads what the last one computed.
  void insert_prefix(const PrefixEntry& entry);

  [[nodiscard]] int get_token_count() const { return token_count_; }
  /// An upper bound on the blocks that evict_blocks() can free.
  [[nodiscard]] int count_evictable_blocks();
  /// Evicts until the pool has `free_count` free blocks, or nothing more can be evicted: first blocks behind the window
  /// of every sequence that ends in the tree, then leaves. Both go in LRU order.
  void evict_blocks(int free_count);
  /// Frees the least recently used snapshot that nothing else refers to, if there is one.
  void evict_snapshot();
  void remove_unpinned_prefixes();

 private:
  struct CachedSnapshot : Snapshot {
    std::uint64_t last_use = 0;
    bool is_pinned = false;
  };

  struct Node {
    Node* parent = nullptr;
    std::vector<std::unique_ptr<Node>> children;
    int first_position = -kBlockTokens;
    std::vector<TokenCacheKey> keys;
    std::vector<BlockId> blocks;              ///< For each group.
    std::shared_ptr<const std::string> salt;  ///< Null if the node is pinned.
    /// Bit i: a prompt or a generated token ends after i + 1 keys, so a match may end there despite boundaries.
    std::bitset<kBlockTokens> match_ends;
    int hidden_state_length = 0;            ///< The number of keys after which blocks[0] holds a hidden state, or 0.
    std::vector<CachedSnapshot> snapshots;  ///< Those that end within its keys.
    std::uint64_t last_use = 0;
    int nearest_leaf_end = 0;  ///< Valid within evict_window_blocks().

    [[nodiscard]] bool is_pinned() const { return salt == nullptr; }
    [[nodiscard]] bool is_visible_to(const std::string& other) const { return is_pinned() || *salt == other; }
  };

  static int count_matching_keys(const Node& node, const PrefixQuery& query);
  [[nodiscard]] bool has_window_blocks(std::span<const BlockId> block_table, int token_count) const;
  Node* insert_node(Node& parent, const PrefixEntry& entry);
  void insert_snapshot(Node& node, const CachedSnapshot& snapshot);
  void replace_blocks(Node& node, std::span<const BlockId> blocks);
  /// Parents come before their children.
  std::vector<Node*> list_nodes();
  void remove_leaf(Node& leaf);
  void evict_window_blocks(std::span<Node* const> nodes, int free_count);

  BlockPool& pool_;
  BlockPool& states_;
  bool is_recurrent_;
  std::vector<int> windows_;
  Node root_;
  std::uint64_t clock_ = 0;
  int token_count_ = 0;
};

}  // namespace taut::lm
