#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace taut {

/// A read-only file that many threads may read. Unlike a mapping, it adds nothing to the resident set and raises an
/// Error, not SIGBUS, if the file shrinks.
class File {
 public:
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void read(std::uint64_t offset, std::size_t bytes, void* target) const;
  /// Asks the system to drop the pages that it has cached.
  void evict() const;
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::uint64_t size_ = 0;
  int descriptor_ = -1;
};

}  // namespace taut
