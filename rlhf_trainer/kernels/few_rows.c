// out[rows, outputs] = x[rows, inputs] · weight[outputs, inputs]ᵀ + bias, for the few rows of a decode step.
// Libraries fetch a piece of the weight, then multiply. Here the next piece arrives while this one is multiplied.

typedef float Lanes __attribute__((vector_size(32), aligned(4)));
enum { LANES = 8, PANEL = 2 * LANES, BLOCK = 6 };  // 12 sums, 2 inputs and a weight fit in 16 registers

static inline __attribute__((always_inline)) void multiply(
    const Lanes *panel, const float *block, long inputs, int halves, float result[BLOCK][PANEL]) {
  Lanes sums[BLOCK][2] = {0};
#pragma GCC unroll 2
  for (long i = 0; i < inputs; i++) {
    __builtin_prefetch(block + BLOCK * (inputs + i));
    for (int output = 0; output < BLOCK; output++)
      for (int half = 0; half < halves; half++) sums[output][half] += panel[2 * i + half] * block[output * inputs + i];
  }
  for (int output = 0; output < BLOCK; output++)
    for (int half = 0; half < halves; half++) ((Lanes *)result[output])[half] = sums[output][half];
}

// `panels` has room for x with its rows rounded up to PANEL. There are at least BLOCK outputs; `bias` may be null.
void product(const float *x, const float *weight, const float *bias, float *panels, float *out,
             long rows, long inputs, long outputs, long threads) {
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static) collapse(2)
    for (long first = 0; first < rows; first += PANEL)
      for (long i = 0; i < inputs; i++)
        for (long row = first; row < first + PANEL; row++)
          panels[first * inputs + i * PANEL + row - first] = row < rows ? x[row * inputs + i] : 0;

#pragma omp for schedule(guided, 8) nowait
    for (long start = 0; start < outputs; start += BLOCK) {
      long from = start + BLOCK > outputs ? outputs - BLOCK : start;  // the last block overlaps the one before
      for (long first = 0; first < rows; first += PANEL) {
        const Lanes *panel = (const Lanes *)(panels + first * inputs);
        float result[BLOCK][PANEL];
        if (rows - first > LANES) multiply(panel, weight + from * inputs, inputs, 2, result);
        else multiply(panel, weight + from * inputs, inputs, 1, result);
        for (long row = first; row < rows && row < first + PANEL; row++)
          for (long output = start; output < from + BLOCK; output++)
            out[row * outputs + output] = result[output - from][row - first] + (bias ? bias[output] : 0);
      }
    }
  }
}

// The same for each expert, whose rows end at its entry of `ends`. An expert without rows is not fetched.
void grouped_product(const float *x, const float *weight, const int *ends, float *panels, float *out,
                     long experts, long inputs, long outputs, long threads) {
  for (long expert = 0, start = 0; expert < experts; start = ends[expert++])
    if (ends[expert] > start)
      product(x + start * inputs, weight + expert * outputs * inputs, 0, panels, out + start * outputs,
              ends[expert] - start, inputs, outputs, threads);
}
