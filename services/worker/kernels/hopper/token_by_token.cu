// A recurrence for keys of 128, one token after another. Decode and prefill rows take the same operations, so their
// bits do not depend on where a prompt is cut. recurrence.py defines the names in capitals that are not defined here.
//
// A block of threads holds 32 rows of one head's matrix in its registers. A TEAM of threads shares two of those rows.

#include "epilogue.cuh"

constexpr int KEY_DIM = 128, ROWS = 32, VALUES = HEADS * VALUE_DIM, SLICES = VALUES / ROWS;
constexpr int TEAM = 8, TEAMS = 32 / TEAM;  // threads, and teams in a warp
constexpr int FOURS = KEY_DIM / 4 / TEAM;   // a thread's share of a row
constexpr int TOKENS = 16;  // that are staged in shared memory at a time

struct Arguments {
  const unsigned short *mixed, *projected;
  const int *step_columns, *rate_columns;
  const float *log_decay, *step_bias, *skip;
  unsigned short *out, *log_keys;  // the log is as in `DraftLog`
  float *log_writes, *log_decays, *pool;
  const int *firsts, *chunks, *slots, *starts, *table;
  const int* lengths;  // null if this launch is for the prefill rows
  int rows, logged, stride, table_width, first_row;  // `stride` is that of `projected`
};

struct Shared {
  float4 keys[TOKENS][KEY_DIM / 4], queries[TOKENS][KEY_DIM / 4], values[TOKENS][ROWS / 4];
  float4 found[TOKENS][TEAM][ROWS / 4 + TEAMS / 2];  // by each member
  float2 rates_and_decays[TOKENS];
};

static_assert(sizeof(Shared) <= STAGED_BYTES);

INLINE int first_value() { return blockIdx.x % SLICES * ROWS; }
INLINE int head() { return first_value() / VALUE_DIM; }
INLINE int group() { return head() / (HEADS / GROUPS); }
// Neighbouring lanes are in different teams. They then read the same keys, which shared memory serves twice as fast.
INLINE int team() { return threadIdx.x / 32 * TEAMS + threadIdx.x % TEAMS; }
INLINE int member() { return threadIdx.x % 32 / TEAMS; }
// A thread stages and finishes a part of one token.
INLINE int own_token() { return threadIdx.x / TEAM; }
INLINE int own_part() { return threadIdx.x % TEAM; }

// A thread's share of one token, on its way to shared memory.
struct Inputs {
  uint2 keys[FOURS], queries[FOURS], values;
  u32 step, rate;

  INLINE void load(const Arguments& in, u64 token) {
    const unsigned short* channels = in.mixed + token * CHANNELS + 4 * own_part();
    const unsigned short* own = in.projected + token * in.stride;
    UNROLL for (int i = 0; i < FOURS; ++i) {
      keys[i] = __ldcg((const uint2*)(channels + KEYS_AT + group() * KEY_DIM + 4 * TEAM * i));
      queries[i] = __ldcg((const uint2*)(channels + QUERIES_AT + group() * KEY_DIM + 4 * TEAM * i));
    }
    values = __ldcg((const uint2*)(channels + VALUES_AT + first_value()));
    step = __ldcg(own + in.step_columns[head()]), rate = DELTA ? __ldcg(own + in.rate_columns[head()]) : 0;
  }

  // The rate and the decay are as in `rate_and_log_decay` of recurrent_common.py.
  INLINE void stage(const Arguments& in, Shared& shared) const {
    UNROLL for (int i = 0; i < FOURS; ++i) {
      shared.keys[own_token()][TEAM * i + own_part()] = four_floats(keys[i]);
      shared.queries[own_token()][TEAM * i + own_part()] = four_floats(queries[i]);
    }
    shared.values[own_token()][own_part()] = four_floats(values);
    float4 given = four_floats({step, rate});
    float size = given.x + in.step_bias[head()];
    size = __fadd_rn(fmaxf(size, 0), log1pf(__expf(-fabsf(size))));
    float decay = __expf(-__expf(in.log_decay[head()]) * size);
    shared.rates_and_decays[own_token()] = {DELTA ? __frcp_rn(__fadd_rn(1, __expf(-given.z))) : size, decay};
  }
};

// This thread's share of a row's product with a vector.
INLINE float dot(const float4 (&row)[FOURS], const float4 (&vector)[FOURS]) {
  float even = 0, odd = 0;
  UNROLL for (int i = 0; i < FOURS; ++i) {
    even = fmaf(row[i].x, vector[i].x, even), odd = fmaf(row[i].y, vector[i].y, odd);
    even = fmaf(row[i].z, vector[i].z, even), odd = fmaf(row[i].w, vector[i].w, odd);
  }
  return even + odd;
}

// Takes COUNT of the staged tokens, and returns what the last writes to the two rows. replay.py updates a state in the
// same way. A token's query waits for the next token, where it fills the time that the team takes to add up a sum.
template <int COUNT>
INLINE float2 advance(Shared& shared, int first, float4 (&state)[2][FOURS]) {
  float4 key[FOURS], query[FOURS];
  float2 found[COUNT];
  float writes[2];
  auto load = [&](float4 (&to)[FOURS], const float4* from) {
    UNROLL for (int i = 0; i < FOURS; ++i) to[i] = from[TEAM * i + member()];
  };
  auto read = [&](int n) {
    load(query, shared.queries[first + n]);
    found[n] = {dot(state[0], query), dot(state[1], query)};
  };
  UNROLL for (int n = 0; n < COUNT; ++n) {
    load(key, shared.keys[first + n]);
    float2 values = ((const float2*)shared.values[first + n])[team()];
    auto [rate, decay] = shared.rates_and_decays[first + n];
    float known[] = {dot(state[0], key), dot(state[1], key)};
    if (DELTA) UNROLL for (int apart = TEAMS; apart < 32; apart *= 2)
      UNROLL for (float& each : known) each += __shfl_xor_sync(~0u, each, apart);
    if (n) read(n - 1);
    UNROLL for (int row = 0; row < 2; ++row) {
      writes[row] = __fmul_rn(DELTA ? fmaf(-decay, known[row], (&values.x)[row]) : (&values.x)[row], rate);
      UNROLL for (int i = 0; i < FOURS; ++i) UNROLL for (int j = 0; j < 4; ++j) {
        float& each = (&state[row][i].x)[j];
        each = fmaf(writes[row], (&key[i].x)[j], __fmul_rn(each, decay));
      }
    }
  }
  read(COUNT - 1);
  UNROLL for (int n = 0; n < COUNT; ++n) ((float2*)shared.found[first + n][member()])[team()] = found[n];
  return {writes[0], writes[1]};
}

INLINE void finish(const Arguments& in, const Shared& shared, u64 token) {
  float4 sums[] = {shared.found[own_token()][0][own_part()]}, value = shared.values[own_token()][own_part()];
  UNROLL for (int i = 1; i < TEAM; ++i) *sums = *sums + shared.found[own_token()][i][own_part()];
  if (!DELTA) UNROLL for (int i = 0; i < 4; ++i) (&sums->x)[i] = fmaf(in.skip[head()], (&value.x)[i], (&sums->x)[i]);
  store_four(in.out + token * VALUES + first_value() + 4 * own_part(), sums, STORED, 1);
}

// Blocks that share a key or a decay store the same values.
INLINE void log_token(const Arguments& in, const Shared& shared, int first, int token, float2 writes) {
  u64 at = first + token;
  int dim = group() * KEY_DIM + threadIdx.x;
  in.log_keys[at * GROUPS * KEY_DIM + dim] = in.mixed[at * CHANNELS + KEYS_AT + dim];
  ((float2*)(in.log_writes + at * VALUES + first_value()))[team()] = writes;
  in.log_decays[at * HEADS + head()] = shared.rates_and_decays[token].y;
}

// A run of decode rows fills the log, and leaves the state alone.
INLINE void recur(const Arguments& in, Shared& shared, int row, int count) {
  bool is_run = in.lengths && count > 1;
  int first = in.firsts[row];
  float4 state[2][FOURS] = {}, *stored[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    int line = in.first_row + first_value() + 2 * team() + half;
    u64 page = in.table[(u64)in.slots[row] * in.table_width + line / PAGE_ROWS];
    stored[half] = (float4*)(in.pool + page * PAGE_STRIDE + line % PAGE_ROWS * KEY_DIM) + member();
  }
  bool resumes = in.starts[row] > 0;
  await_earlier_kernels();
  if (resumes) UNROLL for (int i = 0; i < 2 * FOURS; ++i) state[i % 2][i / 2] = __ldcs(stored[i % 2] + i / 2 * TEAM);
  Inputs inputs;
  if (own_token() < count) inputs.load(in, first + own_token());
  ROLLED for (int left = count; left > 0; left -= TOKENS, first += TOKENS) {
    if (own_token() < left) inputs.stage(in, shared);
    __syncthreads();
    if (TOKENS + own_token() < left) inputs.load(in, first + TOKENS + own_token());
    if (left >= TOKENS && !is_run) {
      ROLLED for (int token = 0; token < TOKENS; token += 8) advance<8>(shared, token, state);
    } else ROLLED for (int token = 0; token < left; ++token) {
      float2 writes = advance<1>(shared, token, state);
      if (is_run) log_token(in, shared, first, token, writes);
    }
    __syncthreads();
    if (own_token() < left) finish(in, shared, first + own_token());
  }
  if (!is_run) UNROLL for (int i = 0; i < 2 * FOURS; ++i) stored[i % 2][i / 2 * TEAM] = state[i % 2][i / 2];
}

// The rows of the run that starts at this decode row. As `run_around` in recurrent_common.py.
INLINE int run_length(const Arguments& in, int row) {
  auto continues = [&](int at) {
    return at > 0 && at < in.logged && in.slots[at] == in.slots[at - 1] && in.lengths[at] == in.lengths[at - 1] + 1;
  };
  if (!in.lengths[row] || continues(row)) return 0;
  return __ffs(~__ballot_sync(~0u, continues(row + 1 + threadIdx.x % 32)));
}

INLINE int first_prefill_row(const Arguments& in) {
  for (int row = threadIdx.x % 32; row / 32 * 32 < in.rows; row += 32)
    if (u32 found = __ballot_sync(~0u, row < in.rows && in.chunks[row])) return row / 32 * 32 + __ffs(found) - 1;
  return in.rows;
}

// The blocks with the same slice take the rows in turns.
extern "C" __global__ void __launch_bounds__(128, 3) token_by_token(const Arguments in) {
  extern __shared__ __align__(16) Shared shared[];
  start_next_kernel();
  int row = (in.lengths ? 0 : first_prefill_row(in)) + blockIdx.x / SLICES;
  ROLLED for (; row < in.rows; row += gridDim.x / SLICES)
    if (int count = in.lengths ? run_length(in, row) : in.chunks[row]) recur(in, *shared, row, count);
  await_earlier_kernels();
}
