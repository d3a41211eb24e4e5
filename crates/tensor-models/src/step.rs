//! One pass through the model: which tokens of which sequences it takes, and where their cache lies.

use std::collections::VecDeque;

use tensor_core::{DType, Device, Result, Tensor};

use crate::config::Config;

/// The most tokens of prompts in one step, which bounds the activations.
pub(crate) const PREFILL_CHUNK: usize = 512;

/// One sequence's part in a step.
pub(crate) struct Row<'a> {
    /// How many of its tokens came before.
    pub position: usize,
    pub len: usize,
    pub blocks: &'a [usize],
    /// Whether its prompt is over. Some sliding windows hold only from then on.
    pub is_decoding: bool,
    /// Whether it takes the rotary frequencies of long texts.
    pub is_long: bool,
}

/// Neighbouring rows that attend in one op: several of one token each, or one of any length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentShape {
    first_row: usize,
    first_token: usize,
    rows: usize,
    len: usize,
    pub is_decoding: bool,
}

impl SegmentShape {
    pub fn tokens(&self) -> usize {
        self.rows * self.len
    }
}

/// The matmuls take all of its tokens at once, and attention takes them by segments.
#[derive(Debug)]
pub(crate) struct Step {
    segments: Vec<SegmentShape>,
    /// For each token. The second is empty unless the model tells long texts from short ones.
    positions: Vec<i32>,
    is_long: Vec<i32>,
    /// For each row, its last token and its blocks.
    last_tokens: Vec<i32>,
    table: Vec<i32>,
    /// The blocks that are first copied, from and to.
    pub copies: Vec<[usize; 2]>,
}

/// What the layers on one device take besides the activations.
pub(crate) struct Inputs {
    /// `[batch or 1, tokens]`
    pub positions: Tensor,
    pub is_long: Option<Tensor>,
    /// An encoder's keys that are no padding.
    pub mask: Option<Tensor>,
    pub segments: Vec<Segment>,
    /// The tokens that need logits, unless all do.
    pub last_tokens: Option<Tensor>,
}

pub(crate) struct Segment {
    pub shape: SegmentShape,
    /// Each row's first position, and its blocks.
    pub position: Tensor,
    pub table: Tensor,
}

impl Step {
    /// There is at least one row.
    pub fn new(config: &Config, rows: &[Row]) -> Self {
        let width = rows.iter().map(|row| row.blocks.len()).max().unwrap_or(0);
        let mut step = Self {
            segments: Vec::new(),
            positions: Vec::new(),
            is_long: Vec::new(),
            last_tokens: Vec::new(),
            table: Vec::new(),
            copies: Vec::new(),
        };
        for (index, &Row { position, len, blocks, is_decoding, is_long }) in rows.iter().enumerate()
        {
            match step.segments.last_mut() {
                Some(last) if len == 1 && last.len == 1 && last.is_decoding == is_decoding => {
                    last.rows += 1;
                }
                _ => step.segments.push(SegmentShape {
                    first_row: index,
                    first_token: step.positions.len(),
                    rows: 1,
                    len,
                    is_decoding,
                }),
            }
            step.positions.extend((position..position + len).map(|at| at as i32));
            if config.is_long(usize::MAX) {
                step.is_long.resize(step.positions.len(), is_long.into());
            }
            step.last_tokens.push(step.positions.len() as i32 - 1);
            step.table.extend(blocks.iter().map(|block| *block as i32));
            step.table.resize((index + 1) * width, 0);
        }
        step
    }

    /// The batch and the tokens of its activations. With several segments, all tokens are in one row.
    pub fn shape(&self) -> [usize; 2] {
        match self.segments[..] {
            [only] => [only.rows, only.len],
            _ => [1, self.positions.len()],
        }
    }

    pub fn inputs(&self, device: &Device, uploads: &mut Uploads) -> Result<Inputs> {
        let rows = self.last_tokens.len();
        let [positions, table] = uploads.get(self, device)?;
        let segment = |&shape: &SegmentShape| {
            Ok(Segment {
                shape,
                position: positions.narrow(0, shape.first_token, shape.rows)?,
                table: table.narrow(0, shape.first_row, shape.rows)?,
            })
        };
        let is_long = (!self.is_long.is_empty())
            .then(|| Tensor::from_slice(&self.is_long, self.shape(), device));
        let last_tokens = (rows < self.positions.len())
            .then(|| Tensor::from_slice(&self.last_tokens, [rows], device));
        Ok(Inputs {
            positions: positions.reshape(self.shape())?,
            is_long: is_long.transpose()?,
            mask: None,
            segments: self.segments.iter().map(segment).collect::<Result<_>>()?,
            last_tokens: last_tokens.transpose()?,
        })
    }
}

impl Inputs {
    /// For whole sequences of `len` tokens, without a cache. `mask` is `[batch, len]`.
    pub fn of_whole(
        config: &Config,
        len: usize,
        mask: Option<&Tensor>,
        device: &Device,
    ) -> Result<Self> {
        let is_long = || Tensor::full([1, 1], u8::from(config.is_long(len)), DType::I32, device);
        let keys = |mask: &Tensor| mask.to_device(device)?.reshape([mask.size(0)?, 1, 1, len]);
        Ok(Self {
            positions: Tensor::arange(0, len, 1, DType::I32, device)?.unsqueeze(0)?,
            is_long: config.is_long(usize::MAX).then(is_long).transpose()?,
            mask: mask.map(keys).transpose()?,
            segments: Vec::new(),
            last_tokens: None,
        })
    }
}

impl Segment {
    /// Its part of `[1, heads, all tokens, size]`, as `[rows, heads, len, size]`.
    pub fn tokens_of(&self, all: &Tensor) -> Result<Tensor> {
        let own = all.narrow(2, self.shape.first_token, self.shape.tokens())?;
        if self.shape.rows == 1 { Ok(own) } else { own.transpose(0, 2) }
    }
}

/// The positions and block tables of the latest steps on one device. A step that decodes the same
/// sequences again only adds 1 to them, so it sends nothing but the same ops.
#[derive(Debug)]
pub(crate) struct Uploads {
    latest: VecDeque<Upload>,
    /// As many as steps are in the pipeline.
    limit: usize,
}

#[derive(Debug)]
struct Upload {
    positions: Vec<i32>,
    table: Vec<i32>,
    tensors: [Tensor; 2],
}

impl Uploads {
    pub fn new(limit: usize) -> Self {
        Self { latest: VecDeque::new(), limit }
    }

    /// The positions and the table of `step`.
    fn get(&mut self, step: &Step, device: &Device) -> Result<[Tensor; 2]> {
        let rows = step.last_tokens.len();
        let table_shape = [rows, step.table.len() / rows];
        let before = Vec::from_iter(step.positions.iter().map(|at| at - 1));
        let precedes = |it: &Upload| {
            it.positions == before && it.table == step.table && it.tensors[1].shape() == table_shape
        };
        let found = self.latest.iter().position(precedes).and_then(|at| self.latest.remove(at));
        // The first step adds too, so that a GPU has compiled every kernel once it is over.
        let mut tensors = match found {
            Some(upload) => upload.tensors,
            None => [
                Tensor::from_slice(&before, [before.len()], device)?,
                Tensor::from_slice(&step.table, table_shape, device)?,
            ],
        };
        tensors[0].add_(1)?;
        self.latest.truncate(self.limit - 1);
        let (positions, table) = (step.positions.clone(), step.table.clone());
        self.latest.push_front(Upload { positions, table, tensors: tensors.clone() });
        Ok(tensors)
    }
}
