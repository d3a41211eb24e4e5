//! The fields of ops that are more than a number.

use super::table::{choices, params};

choices! {
    /// How exactly `f32` matrices must be multiplied. A device may always be more exact.
    #[derive(Default)]
    Precision {
        /// As `f32`.
        #[default]
        Highest = 0, "highest";
        /// The factors may be rounded to 10 bits of mantissa, as TensorFloat-32 does.
        High = 1, "high";
        /// The factors may be rounded to `bf16`.
        Medium = 2, "medium";
    }

    /// How a value between the elements of an image is found.
    Interpolation {
        /// A resize takes the element at or before the place, and a grid the nearest.
        Nearest = 0, "nearest";
        /// The nearest element.
        NearestExact = 1, "nearest-exact";
        /// From two elements along each dimension.
        Linear = 2, "linear";
        /// From four, by Keys' kernel with `a = -0.75`.
        Cubic = 3, "cubic";
    }

    /// What a grid finds outside its image.
    GridPadding {
        /// Zeros.
        Zeros = 0, "zeros";
        /// The nearest edge.
        Border = 1, "border";
        /// The image's mirror image.
        Reflection = 2, "reflection";
    }

    /// What the numbers are whose range an op checks.
    RangeSubject {
        /// Indices.
        Index = 0, "index";
        /// Positions in a sequence.
        Position = 1, "position";
        /// The entries of a block table.
        Block = 2, "block";
        /// For each row of weights to draw by, how many are positive, or -1 if one is no weight.
        Weights = 3, "weights";
        /// How many probabilities lie outside 0 to 1.
        Probabilities = 4, "probabilities";
        /// The offsets of bags, or how many of them are out of order.
        Offsets = 5, "offsets";
    }
}

impl RangeSubject {
    /// Says what is wrong with `value`, which is outside `start..end`.
    pub fn error_message(self, value: i64, start: i64, end: i64) -> String {
        let name = match self {
            Self::Index => "index",
            Self::Position => "position",
            Self::Block => "block",
            Self::Probabilities => return "a probability is outside 0 to 1".into(),
            Self::Offsets => {
                return "offsets must begin with 0, never fall, and not pass the end".into();
            }
            Self::Weights if value < 0 => return "a weight is negative, infinite or NaN".into(),
            Self::Weights => {
                return format!("a row has {value} positive weights, and needs {start}");
            }
        };
        format!("{name} {value} is out of range {start}..{end}")
    }
}

params! {
    /// A convolution over two dimensions. Each pair is `[height, width]`.
    ConvParams {
        /// How far the kernel moves.
        stride: [usize; 2],
        /// The zeros at both ends.
        padding: [usize; 2],
        /// How far apart the kernel's taps are.
        dilation: [usize; 2],
        /// Into how many groups the channels are cut.
        groups: usize,
        /// How exactly it must multiply.
        precision: Precision,
    }

    /// Scaled dot-product attention. After the keys and values come the inputs that `masked`,
    /// `positioned` and `paged` stand for, in that order.
    AttentionParams {
        /// What the scores are multiplied by.
        scale: f64,
        /// Then they become `softcap * tanh(score / softcap)`, before the mask.
        softcap: Option<f64>,
        /// Query `i` sees no key after `position + i`. Keys and values after the last query's are
        /// never read.
        causal: bool,
        /// It sees at most this many keys, of which that one is the last.
        window: Option<usize>,
        /// A `bool` mask says which keys take part, and a float mask is added to the scores.
        masked: bool,
        /// The position is one number, or one for each sequence, and is otherwise 0. With one, all
        /// queries must lie within the keys.
        positioned: bool,
        /// Keys and values are `[blocks, heads, block length, size]`, and a `[batch, blocks]` table
        /// lists each sequence's blocks. Each of its entries must name a block, used or not.
        paged: bool,
        /// How exactly it must multiply.
        precision: Precision,
    }

    /// A resize of the last two dimensions, as PyTorch's `interpolate`.
    ResizeParams {
        /// How values are found.
        mode: Interpolation,
        /// The output's `[height, width]`.
        size: [usize; 2],
        /// The factor by which the height grows, if not the ratio of the sizes.
        height_scale: Option<f64>,
        /// The same for the width.
        width_scale: Option<f64>,
        /// The centres of the corner elements stay in place, and not their outer edges. The
        /// nearest modes ignore this.
        align_corners: bool,
    }

    /// A step of stochastic gradient descent, as PyTorch's.
    SgdParams {
        /// The learning rate.
        rate: f64,
        /// How much of the velocity is kept.
        momentum: f64,
        /// How much of the gradient is left out of the velocity.
        dampening: f64,
        /// How much of the weight is added to the gradient.
        weight_decay: f64,
        /// Nesterov's momentum.
        nesterov: bool,
    }

    /// A step of Adam or AdamW, as PyTorch's.
    AdamParams {
        /// The learning rate.
        rate: f64,
        /// How much of the first moment is kept.
        beta1: f64,
        /// How much of the second is.
        beta2: f64,
        /// What is added to the divisor.
        eps: f64,
        /// The weight decay.
        weight_decay: f64,
        /// The decay shrinks the weight, as in AdamW, and is not added to the gradient.
        decoupled: bool,
        /// The moments are kept as decaying sums, which are the averages over `1 - beta`.
        summed: bool,
        /// The number of this step, from 1.
        step: u64,
    }
}

impl AttentionParams {
    pub(crate) fn optional_count(&self) -> usize {
        usize::from(self.masked) + usize::from(self.positioned) + usize::from(self.paged)
    }

    /// The mask, the position and the block table among the `optional` inputs.
    pub fn optional<'a, T>(&self, optional: &'a [T]) -> [Option<&'a T>; 3] {
        let mut inputs = optional.iter();
        [self.masked, self.positioned, self.paged].map(|has| if has { inputs.next() } else { None })
    }
}

impl ResizeParams {
    /// The factors of the height and the width.
    pub fn scales(&self) -> [Option<f64>; 2] {
        [self.height_scale, self.width_scale]
    }
}
