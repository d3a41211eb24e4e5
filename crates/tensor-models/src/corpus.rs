//! The tokens to train on, and the batch that each step takes from them.

/// Token ids, from which batches of equally long sequences are sampled.
#[derive(Debug)]
pub struct Corpus {
    ids: Vec<u32>,
    length: usize,
    batch_size: usize,
    seed: u64,
}

impl Corpus {
    /// `length` tokens of a sequence are predicted, and it has one more before them. None if there
    /// are too few `ids` for that.
    pub fn new(ids: Vec<u32>, length: usize, batch_size: usize, seed: u64) -> Option<Self> {
        (ids.len() > length).then_some(Self { ids, length, batch_size, seed })
    }

    /// How many tokens of a sequence are predicted.
    pub fn length(&self) -> usize {
        self.length
    }

    /// What tells these tokens from any others. Checkpoints hold it.
    pub fn fingerprint(&self) -> String {
        let hash = blake3::hash(&Vec::from_iter(self.ids.iter().flat_map(|id| id.to_le_bytes())));
        format!("of {} tokens, {:.8}", self.ids.len(), hash.to_hex())
    }

    /// The sequences of a step. They follow from its number alone, wherever the run has started.
    pub fn batch(&self, step: usize) -> Vec<&[u32]> {
        let sequence = |row: usize| {
            let key = [self.seed, step as u64, row as u64].map(u64::to_le_bytes);
            let hash = blake3::hash(key.as_flattened());
            let random = u64::from_le_bytes(std::array::from_fn(|i| hash.as_bytes()[i]));
            let start = random % (self.ids.len() - self.length) as u64;
            &self.ids[start as usize..][..=self.length]
        };
        (0..self.batch_size).map(sequence).collect()
    }
}
