// A whole dispatch by the LL protocol. For a sender, a unit's owner is the rank to send it to.
#include "ll.cuh"
#include "place.cuh"

namespace moe_comm {
namespace {

// An owner's part of a bank.
struct Message {
  const LLDispatch& job;
  char* start;
  unsigned flag;

  __device__ Message(const LLDispatch& job, char* bank, int owner, unsigned flag)
      : job(job), start(bank + owner * job.buffer.owner_stride), flag(flag) {}

  __device__ uint64_t* routing() const { return reinterpret_cast<uint64_t*>(start); }

  __device__ LLRow row(int number) const {
    return {start + (job.buffer.rows_at + number * job.buffer.row_stride), flag};
  }

  // A row's scales go backwards from the end of its room.
  __device__ uint64_t* scale(int number, int col) const {
    return reinterpret_cast<uint64_t*>(row(number + 1).start) - 1 - col;
  }

  __device__ void store(int number, const Piece& piece) const {
    const Place& place = job.receive.place;
#pragma unroll
    for (int n = 0, at = piece.first; n < kVectors; ++n, at += kStep) {
      if (at < place.row_bytes) row(number).store(at, piece.values[n]);
    }
    if (piece.col < place.scale_count) {
      ptx::store_relaxed(scale(number, piece.col), cell_of(piece.scale, flag));
    }
  }
};

// What this rank has for the others.
class Sender {
 public:
  // It begins the loads for this thread's first word and first unit.
  __device__ Sender(const LLDispatch& job, const Deal& deal, const Unit& unit)
      : job_(job),
        place_(job.receive.place),
        deal_(deal),
        first_(unit),
        words_(place_.records_at + job.tokens * Record::words(place_.top_k)) {
    if (blockIdx.x < deal.ranks && threadIdx.x < words_) word_ = routing(blockIdx.x)[threadIdx.x];
    if (unit.number < job.tokens) token_ = token_of(unit);
  }

  // Calls `store(peer, index, word)` for the headers, and for as many records as there could be.
  template <typename Store>
  __device__ void each_word(int blocks, Store store) const {
#pragma unroll 1
    for (int peer = blockIdx.x; peer < deal_.ranks; peer += blocks) {
#pragma unroll 1
      for (int at = threadIdx.x; at < words_; at += blockDim.x) {
        store(peer, at, peer == blockIdx.x && at == threadIdx.x ? word_ : routing(peer)[at]);
      }
    }
  }

  // Calls `store(unit, piece)` for the rows in the outbox, which is `lines` into the heap.
  template <typename Store>
  __device__ void each_piece(int64_t lines, Store store) const {
    Unit unit = first_;
#pragma unroll 1
    for (int token = token_; unit.number < job_.tokens;) {
      if (token >= 0) {
        Piece piece(unit.piece);
        piece.load(place_, lines, token);
        store(unit, piece);
      }
      deal_.advance(unit, false);
      if (unit.number < job_.tokens) token = token_of(unit);
    }
  }

 private:
  const LLDispatch& job_;
  const Place& place_;
  const Deal& deal_;
  const Unit first_;
  const int words_;
  int word_ = 0, token_ = -1;

  __device__ const int* routing(int peer) const {
    return job_.routing + peer * job_.routing_stride;
  }

  // Or -1, if that rank gets fewer.
  __device__ int token_of(const Unit& unit) const {
    const int* words = routing(unit.owner);
    const int records = ptx::load_now(words + kRecords);
    const int at = place_.records_at + unit.number * Record::words(place_.top_k);
    const int token = ptx::load_now(words + at + kToken);
    return unit.number < records ? token : -1;
  }
};

// Reads cells, and reads them again until they have arrived. Those that never do count as zeros.
struct LLReader {
  static constexpr bool kPulls = true;
  const Signals& s;
  const LLDispatch& job;
  const Offer& offer;
  Record record{};
  LLVector vectors[kVectors];
  uint64_t scale;
  unsigned record_flags[sizeof(Record) / sizeof(int)];

  __device__ Message from(int owner) const { return {job, offer.bank(), owner, offer.flag}; }

  __device__ int header_word(int owner, int word) const {
    CellWait wait;
    do {
      const uint64_t cell = ptx::load_relaxed(from(owner).routing() + word);
      if (cell >> 32 == offer.flag) return int(cell);
    } while (wait.goes_on(s, owner));
    return 0;
  }

  __device__ bool reads_ahead(const Unit& unit) const { return unit.number < job.tokens; }

  __device__ void begin(const Headers&, const Unit& unit) { load(unit); }

  __device__ void load(const Unit& unit) {
    const Place& place = job.receive.place;
    const Message message = from(unit.owner);
    const Piece piece(unit.piece);
#pragma unroll
    for (int n = 0, at = piece.first; n < kVectors; ++n, at += kStep) {
      if (at < place.row_bytes) vectors[n].load(message.row(unit.number).vector(at));
    }
    scale = cell_of(0, offer.flag);
    if (piece.col < place.scale_count)
      scale = ptx::load_relaxed(message.scale(unit.number, piece.col));
    const uint64_t* cells =
        message.routing() + place.records_at + unit.number * Record::words(place.top_k);
    int next = 0;
    record.read(place.top_k, [&](unsigned word) {
      const uint64_t cell = ptx::load_relaxed(cells + word);
      record_flags[next++] = cell >> 32;
      return int(cell);
    });
  }

  __device__ Piece finish(const Unit& unit) {
    Piece piece(unit.piece);
#pragma unroll 1
    for (CellWait wait;; load(unit)) {
      unsigned lacks = unsigned(scale >> 32) ^ offer.flag;
      for (unsigned flag : record_flags) lacks |= flag ^ offer.flag;
#pragma unroll
      for (int n = 0, at = piece.first; n < kVectors; ++n, at += kStep) {
        if (at < job.receive.place.row_bytes) lacks |= vectors[n].lacks(offer.flag);
        piece.values[n] = vectors[n].data();
      }
      if (!__any_sync(~0u, lacks)) break;
      if (!__all_sync(~0u, wait.goes_on(s, unit.owner))) {
        record = {};
        break;
      }
    }
    piece.scale = int(scale);
    return piece;
  }
};

// Writes what `route_and_pack` would have, in an ordinary dispatch.
template <bool kZeroCopy>
__device__ void send_plainly(const Exchange& exchange, const LLDispatch& job, const Sender& sender,
                             int blocks) {
  const Place& place = job.receive.place;
  const Channel& channel = exchange.s.channels[kDispatch];
  const int64_t outbox = bank_line(channel, *channel.sent), me = exchange.s.rank;
  sender.each_word(blocks, [&](int peer, int at, int word) {
    const int64_t lines = exchange.lines[peer] + outbox + me * job.receive.step.routing_lines;
    const_cast<int*>(place.routing)[lines * kLineWords + at] = word;
  });
  if (!kZeroCopy) return;
  sender.each_piece(outbox, [&](const Unit& at, const Piece& piece) {
    piece.store<kRank>(place, 0, me * place.pitch + at.number, exchange.lines[at.owner] * kLine);
  });
}

template <Layout kLayout, bool kZeroCopy>
__global__ void __launch_bounds__(kLLThreads, 2)
    ll_dispatch_kernel(const __grid_constant__ Signals s, const __grid_constant__ LLDispatch job,
                       const __grid_constant__ Deal deal_alone, const __grid_constant__ Deal deal) {
  const Step& step = job.receive.step;
  const Place& place = job.receive.place;
  Exchange exchange(s, kDispatch, step, place.grid);
  Unit unit = deal.first(place.grid, false);
  ptx::griddep_wait();
  if (sends()) {
    const Sender sender(job, deal, unit);
    Offer offer(exchange, kDispatch, step, job.buffer);
    offer.settle(true);
    const auto to = [&](int peer) { return Message(job, offer.bank(peer), s.rank, offer.flag); };
    const auto in_cells = [&] {
      sender.each_word(gridDim.x, [&](int peer, int at, int word) {
        ptx::store_relaxed(to(peer).routing() + at, cell_of(word, offer.flag));
      });
      const int64_t outbox = bank_line(s.channels[kDispatch], offer.count - 1);
      sender.each_piece(outbox, [&](const Unit& at, const Piece& piece) {
        to(at.owner).store(at.number, piece);
      });
    };
    return offer.send(in_cells, [&] { send_plainly<kZeroCopy>(exchange, job, sender, gridDim.x); });
  }

  Offer offer(exchange, kDispatch, step, job.buffer);
  offer.settle(true);
  if (__builtin_expect(offer.is_taken(), true)) {
    return place_all<kLayout>(place, deal, LLReader{s, job, offer}, unit, false);
  }
  if (blockIdx.x == 0) {
    if (offer.is_made) {
      send_plainly<kZeroCopy>(exchange, job,
                              Sender(job, deal_alone, deal_alone.first(alone(), false)), 1);
    }
    offer.withdraw();
  }
  receive<kLayout, !kZeroCopy>(exchange, job.receive, deal);
}

// By `Layout`, and last for a zero-copy dispatch.
constexpr void (*kKernels[])(Signals, LLDispatch, Deal, Deal) = {
    ll_dispatch_kernel<kExpert, false>, ll_dispatch_kernel<kRank, false>,
    ll_dispatch_kernel<kBatched, false>, ll_dispatch_kernel<kRank, true>};

}  // namespace

LLDispatchKernel::LLDispatchKernel(const Signals& signals, bool use_pdl)
    : signals(signals), use_pdl(use_pdl) {
  for (auto kernel : kKernels) load(kernel);
}

void LLDispatchKernel::run(const LLDispatch& job, cudaStream_t stream) const {
  const Place& place = job.receive.place;
  const auto kernel = kKernels[job.zero_copy ? kBatched + 1 : place.layout];
  Place again = place;
  again.grid = alone();
  launch_place(kernel, place, signals.ranks, use_pdl, stream, kRoles, signals, job,
               Deal(again, signals.ranks));
}

}  // namespace moe_comm
