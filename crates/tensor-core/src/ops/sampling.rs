//! Random draws. All follow from uniform `f32` numbers, which are the same on every device.

use tensor_ir::RangeSubject;

use crate::{DType, Device, Error, Result, Scalar, Tensor};

/// The random bits of a uniform `f32`.
const BITS: u32 = 24;
const UNIT: f64 = (1 << BITS) as f64;

impl Tensor {
    /// Random integers, uniform on `low..high`. See [`Device::manual_seed`].
    pub fn randint(
        low: i64,
        high: i64,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("randint: {low}..{high} {why}"));
        if low >= high {
            return Err(refuse("is empty"));
        }
        let span = high.checked_sub(low).ok_or_else(|| refuse("has 2^63 numbers or more"))?;
        let largest_exact: u64 = match dtype {
            DType::F64 => 1 << 53,
            DType::F32 => 1 << 24,
            DType::F16 => 1 << 11,
            DType::BF16 => 1 << 8,
            _ => u64::MAX,
        };
        let fits = |end: i64| Scalar::from(end).fits(dtype) && end.unsigned_abs() <= largest_exact;
        if !fits(low) || !fits(high - 1) {
            return Err(refuse(&format!("has numbers that {dtype} does not hold")));
        }
        random_63_bits(shape.as_ref(), device)?.remainder(span)?.add(low)?.to_dtype(dtype)
    }

    /// The numbers `0..len` in a random order, as `i64`.
    pub fn randperm(len: usize, device: &Device) -> Result<Self> {
        Ok(random_63_bits(&[len], device)?.sort(0, false)?.1)
    }

    /// For each of these probabilities, 1 with that probability and else 0, in this dtype. One
    /// outside 0 to 1 poisons the result.
    pub fn bernoulli(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(self.misuse("bernoulli", "probabilities are floats"));
        }
        let chances = self.detach().upcast()?;
        let drawn = Self::rand(self.shape(), chances.dtype(), &self.device())?.lt(&chances)?;
        let is_wrong = chances.ge(0)?.logical_and(&chances.le(1)?)?.logical_not()?;
        let checked = is_wrong.zero_unless_any(RangeSubject::Probabilities)?;
        drawn.to_dtype(self.dtype())?.add(&checked.to_dtype(self.dtype())?)
    }

    /// Draws `count` `i64` indices from each row of weights, each as likely as its share of the
    /// row's sum. Without `replacement`, none is drawn twice. It needs no read.
    ///
    /// An index of weight 0 is never drawn. A weight that is negative, infinite or NaN poisons the
    /// result, and so does a row with too few positive ones.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{Device, Tensor};
    /// let logits = Tensor::from_vec(vec![0.5, f32::NEG_INFINITY, 2.0], [1, 3], &Device::cpu())?;
    /// let token = logits.softmax(-1)?.multinomial(1, false)?;
    /// assert_ne!(token.item::<i64>()?, 1);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn multinomial(&self, count: usize, replacement: bool) -> Result<Self> {
        if self.rank() == 0 || !self.dtype().is_float() {
            return Err(self.misuse("multinomial", "the weights must be rows of floats"));
        }
        let needed = if replacement { 1 } else { count.max(1) };
        if needed > self.size(-1)? {
            let why = format_args!("a row is too short to draw {count} from");
            return Err(self.misuse("multinomial", why));
        }
        let weights = self.detach().upcast()?;
        let is_zero = weights.eq(0)?;
        let largest = weights.max_dim(-1, true)?;
        let is_valid =
            weights.min_dim(-1, true)?.ge(0)?.logical_and(&largest.lt(f64::INFINITY)?)?;
        let positive = (self.size(-1)? as i64 - is_zero.sum_dim(-1, true)?)?
            .masked_fill(&is_valid.logical_not()?, -1)?
            .in_range(RangeSubject::Weights, needed as i64..i64::MAX)?;
        let drawn = if needed == 1 {
            by_running_sums(&weights.div(&largest)?, &is_zero, count)?
        } else {
            by_race(&weights, &is_zero, count)?
        };
        drawn.add(&positive.mul(0)?)
    }

    /// An `i64` zero, which is poisoned if any of this mask is true.
    pub(super) fn zero_unless_any(&self, subject: RangeSubject) -> Result<Self> {
        self.sum()?.in_range(subject, 0..1)
    }
}

/// [`BITS`] random bits in each `i64`.
fn random_bits(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, DType::F32, device)?.mul(UNIT)?.to_dtype(DType::I64)
}

fn random_63_bits(shape: &[usize], device: &Device) -> Result<Tensor> {
    let mut bits = random_bits(shape, device)?;
    for _ in 0..2 {
        bits = bits.bitwise_left_shift(BITS)?.bitwise_or(&random_bits(shape, device)?)?;
    }
    bits.bitwise_and(i64::MAX)
}

/// Draws with replacement, from weights of at most 1. Their running sums are integers, which lose
/// no small weight, never fall, and do not depend on the order in which a device adds.
fn by_running_sums(weights: &Tensor, is_zero: &Tensor, count: usize) -> Result<Tensor> {
    let one = 1i64 << (61 - weights.size(-1)?.ilog2());
    let whole = weights.mul(one as f64)?.to_dtype(DType::I64)?.maximum(1)?;
    let sums = whole.masked_fill(is_zero, 0)?.cumsum(-1)?;
    let total = sums.narrow(-1, weights.size(-1)? - 1, 1)?;

    let mut shape = weights.shape().to_vec();
    shape[weights.rank() - 1] = count;
    let high = random_bits(&shape, &weights.device())?;
    let low = random_bits(&shape, &weights.device())?;
    // The total times a fraction of 48 bits, in parts that fit an `i64`.
    let total_high = total.bitwise_right_shift(BITS)?;
    let total_low = total.bitwise_and((1i64 << BITS) - 1)?;
    let carry = (low * &total_high + (&high * total_low)?)?.bitwise_right_shift(BITS)?;
    sums.searchsorted(&(high * total_high + carry)?, true)
}

/// Draws without replacement. Each index waits for an exponential time at the rate of its weight,
/// and the first `count` win.
fn by_race(weights: &Tensor, is_zero: &Tensor, count: usize) -> Result<Tensor> {
    let uniform = || Tensor::rand(weights.shape(), DType::F32, &weights.device());
    // One draw is 0 once in 2^24, and would then win with any weight. A second fills in below it.
    let fine = uniform()?.add(0.5 / UNIT)?.div(UNIT)?;
    let uniform = uniform()?.add(&fine)?.minimum(1.0 - 1.0 / UNIT)?;
    let log_times = uniform.neg()?.log1p()?.neg()?.log()?.to_dtype(weights.dtype())?;
    // A GPU may take a subnormal weight for 0, and yet it must beat those that are.
    let keys = weights.log()?.sub(&log_times)?.maximum(-1e4)?;
    Ok(keys.masked_fill(is_zero, f64::NEG_INFINITY)?.topk(count, -1, true)?.1)
}
