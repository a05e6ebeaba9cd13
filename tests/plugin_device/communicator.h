// Bytes between the ranks of one communicator, through abstract Unix sockets.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace emulated {

// Work on a stream has no caller to report to, so a fault ends the rank.
[[noreturn]] void Fail(const char* cause);

class Communicator {
 public:
  // Returns once all ranks have joined.
  Communicator(const std::string& id, size_t rank, size_t ranks);

  // Returns only after the peer has begun the matching Receive.
  void Send(const char* data, size_t bytes, size_t peer, std::chrono::microseconds link_time = {});
  void Receive(char* data, size_t bytes, size_t peer);
  std::vector<std::string> AllGather(const char* data, size_t bytes);

  const size_t rank, ranks;

 private:
  std::vector<int> to_, from_;
};

}  // namespace emulated
