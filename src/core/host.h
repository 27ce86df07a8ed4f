#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace taut {

/// Cores that this process may keep busy, given its affinity and its container's quota. SMT siblings count once.
int usable_cores();

/// Bytes that this process can still take without swapping or passing its container's limit.
std::size_t available_host_memory();

/// Such as "1.25 GB".
std::string format_bytes(std::size_t bytes);

/// Asks for huge pages under a large range that is about to be filled. Faulting in small ones can cost more than the
/// work.
void prefer_huge_pages(void* data, std::size_t bytes);

/// Zeroed, page-aligned memory that becomes resident only as it is touched.
class HostBuffer {
 public:
  enum class Pages { small, huge };

  HostBuffer() = default;
  HostBuffer(std::size_t bytes, Pages pages);

  [[nodiscard]] std::byte* data() const { return data_.get(); }

 private:
  std::shared_ptr<std::byte> data_;
};

/// Lays out arrays one after another in a block that is allocated once its size is known: run the same calls first
/// with no base to measure, then with the block.
class Arena {
 public:
  explicit Arena(std::byte* base = nullptr) : base_(base) {}

  template <class T = std::byte>
  T* take(std::size_t count) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = size_;
    size_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* base_;
  std::size_t size_ = 0;
};

}  // namespace taut
