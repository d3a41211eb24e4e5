//! The inputs, timing and checks of `gpu-matmul` and `gpu-attention`.
//!
//! The Burn peer compiles this file too, so that both sides do the same work. It may use only `std`.

use std::time::{Duration, Instant};

pub type Error = Box<dyn std::error::Error + Send + Sync>;

const TIMED_RUNS: usize = 7;
/// Autotuning counts as over once this many runs in a row are close to the fastest so far.
const STEADY_RUNS: usize = 3;
/// A GPU needs some work to raise its clock.
const MIN_WARM_UP: Duration = Duration::from_secs(1);
/// On a noisy machine the times may never be steady.
const MAX_WARM_UP_RUNS: usize = 40;

#[derive(Clone, Copy)]
pub enum Op {
    /// Of two square matrices.
    Matmul { size: usize },
    /// Causal, on a batch of one.
    Attention { heads: usize, positions: usize, head_size: usize },
}

pub struct Problem {
    /// The row of the benchmark.
    pub name: &'static str,
    pub op: Op,
    pub is_f16: bool,
    /// How often a run computes the op before its one read, so that the round trip counts for little.
    pub calls: usize,
}

impl Problem {
    /// The problems of a workload, in sizes for a software adapter or for a real GPU.
    pub fn all(workload: &str, is_software: bool) -> Vec<Self> {
        match workload {
            "gpu-matmul" => {
                let (size, calls) = if is_software { (1024, 1) } else { (8192, 4) };
                let op = Op::Matmul { size };
                vec![
                    Self { name: "gpu-matmul-f32", op, is_f16: false, calls },
                    Self { name: "gpu-matmul-f16", op, is_f16: true, calls },
                ]
            }
            "gpu-attention" => {
                let (op, calls) = if is_software {
                    (Op::Attention { heads: 8, positions: 512, head_size: 64 }, 1)
                } else {
                    (Op::Attention { heads: 32, positions: 4096, head_size: 128 }, 16)
                };
                vec![Self { name: "gpu-attention", op, is_f16: true, calls }]
            }
            _ => Vec::new(),
        }
    }

    /// The rows and columns of each operand and of the output, as a matrix.
    pub fn matrix_shape(&self) -> [usize; 2] {
        match self.op {
            Op::Matmul { size } => [size, size],
            Op::Attention { heads, positions, head_size } => [heads * positions, head_size],
        }
    }

    /// The values of the operand at `index`: the left and right matrices, or query, key and value.
    pub fn operand(&self, index: usize) -> Vec<f32> {
        let [rows, columns] = self.matrix_shape();
        (0..rows * columns).map(|at| self.value(index, at)).collect()
    }

    /// A pseudo-random value that the problem's dtype holds exactly.
    fn value(&self, operand: usize, at: usize) -> f32 {
        let mut hash = (3 * at + operand + 1) as u64;
        for factor in [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
            hash = (hash ^ (hash >> 30)).wrapping_mul(factor);
        }
        let bits = if self.is_f16 { 11 } else { 24 };
        let uniform = (hash >> (64 - bits)) as f32 / (1u32 << (bits - 1)) as f32 - 1.0;
        // Small queries would weigh all keys alike, and hide wrong scores.
        if matches!(self.op, Op::Attention { .. }) && operand == 0 {
            4.0 * uniform
        } else {
            uniform
        }
    }

    /// One row of the output, worked out on the host.
    fn expected(&self, row: usize) -> Vec<f64> {
        let [_, columns] = self.matrix_shape();
        let value = |operand: usize, row: usize, at: usize| {
            f64::from(self.value(operand, row * columns + at))
        };
        // Either op's row is a weighted sum of rows of its last operand.
        let (operand, first, weights): (usize, usize, Vec<f64>) = match self.op {
            Op::Matmul { size } => (1, 0, (0..size).map(|at| value(0, row, at)).collect()),
            Op::Attention { positions, .. } => {
                let first = row - row % positions;
                let weight = |key: usize| {
                    let dot: f64 =
                        (0..columns).map(|at| value(0, row, at) * value(1, key, at)).sum();
                    (dot / (columns as f64).sqrt()).exp()
                };
                let weights: Vec<f64> = (first..=row).map(weight).collect();
                let total: f64 = weights.iter().sum();
                (2, first, weights.iter().map(|weight| weight / total).collect())
            }
        };
        let column = |at: usize| -> f64 {
            weights.iter().zip(first..).map(|(weight, row)| weight * value(operand, row, at)).sum()
        };
        (0..columns).map(column).collect()
    }

    fn check(&self, sums: &[f32], expected: &[f64]) -> Result<(), Error> {
        if sums.len() != expected.len() {
            return Err(format!("{} gave a row of {} values", self.name, sums.len()).into());
        }
        // An f32 matmul that rounds its operands to tf32 is outside of this.
        let tolerance = if self.is_f16 { 2e-2 } else { 1e-4 };
        let tolerance = tolerance * expected.iter().map(|value| value.abs()).fold(0.0, f64::max);
        for (&sum, expected) in sums.iter().zip(expected) {
            let found = f64::from(sum) / self.calls as f64;
            if !found.is_finite() || (found - expected).abs() > tolerance {
                return Err(format!("{} gave {found}, and the host {expected}", self.name).into());
            }
        }
        Ok(())
    }

    /// The GFLOP/s of `run`, once autotuning is over.
    ///
    /// `run(row)` computes the op [`Self::calls`] times, and reads the f32 sum of that row of each
    /// output. Every output counts toward what is read, so a lazy backend can skip none.
    pub fn gflops(&self, run: impl Fn(usize) -> Result<Vec<f32>, Error>) -> Result<f64, Error> {
        let [rows, _] = self.matrix_shape();
        for row in [0, rows / 3] {
            self.check(&run(row)?, &self.expected(row))?;
        }
        let expected = self.expected(rows - 1);
        let time = || -> Result<f64, Error> {
            let start = Instant::now();
            let sums = run(rows - 1)?;
            let seconds = start.elapsed().as_secs_f64();
            self.check(&sums, &expected)?;
            Ok(seconds)
        };
        warm_up(time)?;
        let mut times = (0..TIMED_RUNS).map(|_| time()).collect::<Result<Vec<f64>, Error>>()?;
        times.sort_by(f64::total_cmp);
        Ok(self.calls as f64 * self.flop() / 1e9 / times[TIMED_RUNS / 2])
    }

    fn flop(&self) -> f64 {
        match self.op {
            Op::Matmul { size } => 2.0 * (size as f64).powi(3),
            // Two matmuls, of which the mask leaves half.
            Op::Attention { heads, positions, head_size } => {
                2.0 * (heads * head_size) as f64 * (positions as f64).powi(2)
            }
        }
    }
}

/// Calls `time`, which gives the seconds of a run, until those are steady.
pub fn warm_up<E>(mut time: impl FnMut() -> Result<f64, E>) -> Result<(), E> {
    let start = Instant::now();
    let mut times = Vec::new();
    loop {
        times.push(time()?);
        let fastest = times.iter().copied().fold(f64::MAX, f64::min);
        let steady = times.iter().rev().take_while(|&&seconds| seconds < 1.25 * fastest).count();
        let is_over = steady >= STEADY_RUNS || times.len() >= MAX_WARM_UP_RUNS;
        if is_over && start.elapsed() >= MIN_WARM_UP {
            return Ok(());
        }
    }
}
