//! Weights that arrive a block at a time, and that sessions share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tensor_ir::{DType, Meta, Result, TensorId};

use crate::SharedData;

/// Builds one weight at a time, on a session's own thread. A failure is kept until `finish`.
pub trait Loader {
    /// Starts a weight. Sessions that give one `key` get one copy of it.
    fn begin(&mut self, dims: &[usize], dtype: DType, key: [u8; 32]);

    /// Whether the weight still has a use for bytes: it has not failed, and no session had it.
    fn wants_bytes(&self) -> bool;

    /// Adds the next elements, which are of `dtype`. `f32`, `f16` and `bf16` convert to each other.
    fn append(&mut self, dtype: DType, bytes: Result<&[u8]>);

    /// Makes the weight tensor `id`, or poisons that if `checked` or an earlier step has failed.
    fn finish(&mut self, id: TensorId, checked: Result<()>) -> Result<()>;
}

/// The weights that some session of a device holds, by their keys.
#[derive(Default)]
pub(crate) struct SharedWeights(Mutex<HashMap<[u8; 32], Weight>>);

type Weight = (Meta, Weak<SharedData>);

impl SharedWeights {
    pub fn get(&self, key: &[u8; 32], meta: &Meta) -> Option<Arc<SharedData>> {
        self.0.lock().get(key).filter(|(known, _)| known == meta)?.1.upgrade()
    }

    pub fn insert(&self, key: [u8; 32], meta: Meta, data: &Arc<SharedData>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, (_, data)| data.strong_count() > 0);
            let kept = all.len();
            all.shrink_to(2 * kept);
            all.reserve(kept);
        }
        all.insert(key, (meta, Arc::downgrade(data)));
    }
}
