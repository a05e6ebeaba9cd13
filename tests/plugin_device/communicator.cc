#include "communicator.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace emulated {
namespace {

constexpr int kTimeoutSeconds = 120;

int NewSocket() {
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) Fail("no socket is to be had");
  return fd;
}

int WithTimeout(int fd) {
  timeval limit{kTimeoutSeconds, 0};
  if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit))) Fail("a rank did not join");
  return fd;
}

sockaddr_un AddressOf(const std::string& id, size_t rank) {
  sockaddr_un address{AF_UNIX, {}};
  ("emulated-mlu-" + id + std::to_string(rank)).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return address;
}

template <typename Byte, typename Call>
void MoveAll(Call call, int fd, Byte* data, size_t bytes) {
  while (bytes) {
    ssize_t moved = call(fd, data, bytes, MSG_NOSIGNAL);
    if (moved < 0 && errno == EINTR) continue;
    // As with NCCL, nothing tells the rank that its peer has gone.
    if (!moved || (moved < 0 && errno != EAGAIN)) sleep(kTimeoutSeconds);
    if (moved <= 0) Fail("a peer has gone or does not answer");
    data += moved;
    bytes -= moved;
  }
}

void WriteNumber(int fd, size_t number) { MoveAll(send, fd, reinterpret_cast<char*>(&number), sizeof(number)); }

size_t ReadNumber(int fd) {
  size_t number;
  MoveAll(recv, fd, reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

}  // namespace

void Fail(const char* cause) {
  std::fprintf(stderr, "emulated MLU: %s\n", cause);
  std::_Exit(1);
}

Communicator::Communicator(const std::string& id, size_t rank, size_t ranks)
    : rank(rank), ranks(ranks), to_(ranks), from_(ranks) {
  int listener = WithTimeout(NewSocket());
  auto address = AddressOf(id, rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof(address)) || listen(listener, ranks)) {
    Fail("the communicator's address is taken");
  }
  for (size_t peer = 0; peer < ranks; ++peer) {
    auto address = AddressOf(id, peer);
    to_[peer] = WithTimeout(NewSocket());
    for (int tries = 0; connect(to_[peer], reinterpret_cast<sockaddr*>(&address), sizeof(address)); ++tries) {
      if (tries == 100 * kTimeoutSeconds) Fail("a rank did not join");
      usleep(10'000);
    }
    WriteNumber(to_[peer], rank);
  }
  for (size_t joined = 0; joined < ranks; ++joined) {
    int fd = WithTimeout(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    from_.at(ReadNumber(fd)) = fd;
  }
  close(listener);
}

void Communicator::Send(const char* data, size_t bytes, size_t peer, std::chrono::microseconds link_time) {
  if (ReadNumber(to_[peer]) != bytes) Fail("a send and its receive differ in size");
  std::this_thread::sleep_for(link_time);
  MoveAll(send, to_[peer], data, bytes);
}

void Communicator::Receive(char* data, size_t bytes, size_t peer) {
  WriteNumber(from_[peer], bytes);
  MoveAll(recv, from_[peer], data, bytes);
}

std::vector<std::string> Communicator::AllGather(const char* data, size_t bytes) {
  std::vector<std::string> all(ranks, std::string(data, bytes));
  for (size_t step = 1; step < ranks; ++step) {
    std::thread sender([&] { Send(all[rank].data(), bytes, (rank + step) % ranks); });
    size_t source = (rank + ranks - step) % ranks;
    Receive(all[source].data(), bytes, source);
    sender.join();
  }
  return all;
}

}  // namespace emulated
