// An NVSHMEM transport whose puts cross loopback TCP. The heap must be in host memory.
//
// NVSHMEM's proxy thread writes each operation to a socket, and a thread of the target applies it,
// as a NIC would. Gets and fetching atomics are refused: moe_comm makes none.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "plugin.h"

namespace {

using namespace plugin;

struct Request {
  enum { kWrite, kSet, kAdd, kAnswer } kind;
  char* address;
  uint64_t value;  // For a write, the bytes that follow.
};

struct Link {
  int socket;
  std::mutex turn;
  bool unanswered = false;
};

Link* links;  // By PE. Never freed, since the proxy thread outlives static objects.
std::atomic<uint64_t> bytes_put;

// What is sent to a process that has ended is lost.
void write_all(int socket, const void* data, size_t bytes) {
  for (auto* at = static_cast<const char*>(data); bytes;) {
    const ssize_t done = send(socket, at, bytes, MSG_NOSIGNAL);
    if (done < 0 && errno != EINTR) return;
    if (done > 0) at += done, bytes -= done;
  }
}

bool read_all(int socket, void* data, size_t bytes) {
  for (auto* at = static_cast<char*>(data); bytes;) {
    const ssize_t done = recv(socket, at, bytes, MSG_WAITALL);
    if (done == 0 || (done < 0 && errno != EINTR)) return false;
    if (done > 0) at += done, bytes -= done;
  }
  return true;
}

// With MOE_COMM_TEST_MB_PER_S, what follows a write on its link waits as long as the write would
// take.
void pace(uint64_t bytes) {
  using Clock = std::chrono::steady_clock;
  static const char* rate = getenv("MOE_COMM_TEST_MB_PER_S");
  if (!rate) return;
  thread_local Clock::time_point free;
  const auto late = std::chrono::microseconds(200);  // That a sleep may have overrun by.
  free = std::max(free, Clock::now() - late) + std::chrono::nanoseconds(bytes * 1000 / atoi(rate));
  std::this_thread::sleep_until(free);
}

void serve(int socket) {
  for (Request request; read_all(socket, &request, sizeof request);) {
    auto* word = reinterpret_cast<uint64_t*>(request.address);
    switch (request.kind) {
      case Request::kWrite:
        read_all(socket, request.address, request.value);
        pace(request.value);
        break;
      case Request::kSet:
        __atomic_store_n(word, request.value, __ATOMIC_SEQ_CST);
        break;
      case Request::kAdd:
        __atomic_fetch_add(word, request.value, __ATOMIC_SEQ_CST);
        break;
      case Request::kAnswer:
        write_all(socket, "", 1);
    }
  }
}

int post(int pe, Request request, const char* data = nullptr) {
  Link& link = links[pe];
  const std::lock_guard lock(link.turn);
  write_all(link.socket, &request, sizeof request);
  if (data) write_all(link.socket, data, request.value);
  link.unanswered = true;
  return 0;
}

int copy(Transport*, int pe, CopyVerb verb, Place* remote, Place* local, CopySize size, int) {
  const size_t bytes = size.count * size.each;
  if (verb.operation == kPutValue && bytes == sizeof(uint64_t)) {
    return post(pe, {Request::kSet, remote->address, *reinterpret_cast<uint64_t*>(local->address)});
  }
  if (verb.operation != kPut && verb.operation != kPutValue) return 1;
  bytes_put += bytes;
  return post(pe, {Request::kWrite, remote->address, bytes}, local->address);
}

int atomic(Transport*, int pe, void*, AtomicVerb verb, AtomicTarget* target, AtomicSize size, int) {
  const int op = verb.operation;
  const bool sets = op == kSet || op == kSignal || op == kSignalSet;
  if (size.bytes != sizeof(uint64_t) || !(sets || op == kAdd || op == kSignalAdd)) return 1;
  return post(pe, {sets ? Request::kSet : Request::kAdd, target->place.address, target->value});
}

int quiet(Transport*, int pe, int) {
  Link& link = links[pe];
  const std::lock_guard lock(link.turn);
  if (link.unanswered) {
    Request request{Request::kAnswer, nullptr, 0};
    write_all(link.socket, &request, sizeof request);
    read_all(link.socket, &request, 1);
    link.unanswered = false;
  }
  return 0;
}

int undelayed(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

int connect_all(Transport* transport, int*, int) {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in own{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof own;
  auto* address = reinterpret_cast<sockaddr*>(&own);
  std::vector<sockaddr_in> all(transport->pes);
  if (bind(listener, address, size) || listen(listener, transport->pes) ||
      getsockname(listener, address, &size) ||
      transport->bootstrap->all_gather(&own, all.data(), size, transport->bootstrap)) {
    return 1;
  }
  links = new Link[transport->pes];
  for (int pe = 0; pe < transport->pes; ++pe) {
    links[pe].socket = undelayed(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (connect(links[pe].socket, reinterpret_cast<sockaddr*>(&all[pe]), size)) return 1;
  }
  for (int pe = 0; pe < transport->pes; ++pe) {
    const int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (accepted < 0) return 1;
    std::thread(serve, undelayed(accepted)).detach();
  }
  return close(listener);
}

}  // namespace

extern "C" int nvshmemt_init(Transport** made, void*, int version) {
  if (version != kVersion) return 1;
  *made = static_cast<Transport*>(calloc(1, sizeof(Transport)));
  Transport& t = **made;
  const auto nothing = [](auto...) { return 0; };
  t.version = version, t.attributes = kConnected, t.is_initialized = true;
  t.can_reach = [](int* how, void*, Transport*) { return *how = kReachedByCpu, 0; };
  t.connect = connect_all, t.copy = copy, t.atomic = atomic, t.quiet = quiet;
  t.register_memory = nothing, t.release_memory = nothing, t.finalize = nothing, t.show = nothing;
  // The proxy spins, and the tests have more ranks than CPUs.
  t.progress = [](Transport*) { return usleep(20), 0; };
  t.longest_copy = 1 << 16;  // So that a message is several puts ahead of its flag.
  return 0;
}

// For the tests: what this process has put, or -1 if NVSHMEM has not started this transport.
extern "C" int64_t socket_network_bytes() { return links ? int64_t(bytes_put) : -1; }
