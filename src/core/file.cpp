#include "core/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/fail.h"

namespace taut {

File::File(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);
  if (error) fail("cannot open ", path_, ": ", error.message());
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail("cannot open ", path_, ": ", std::generic_category().message(errno));
}

File::~File() { ::close(descriptor_); }

void File::read(std::uint64_t offset, std::size_t bytes, void* target) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor_, static_cast<char*>(target) + done, bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) fail(path_, " is truncated: it ends before byte ", offset + bytes);
    if (count < 0 && errno != EINTR) fail("cannot read ", path_, ": ", std::generic_category().message(errno));
    if (count > 0) done += static_cast<std::size_t>(count);
  }
}

void File::evict() const {
  ::fdatasync(descriptor_);  // Pages of a fresh download stay until they are written.
  ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace taut
