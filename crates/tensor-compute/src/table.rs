//! A session's tensors, by id.

use tensor_ir::{Error, Meta, Result, TensorId};

pub struct Live<T> {
    pub meta: Meta,
    pub tensor: T,
    /// Made by `Empty` and not yet used, so that writing bytes into it changes nothing else.
    pub writable: bool,
}

/// A slot is free, holds a tensor, or holds the failure that stands in for one.
type Slot<T> = Option<Result<Live<T>>>;

pub struct Table<T> {
    slots: Vec<Slot<T>>,
    held: u64,
    limit: u32,
}

impl<T> Table<T> {
    pub fn new(limit: u32) -> Self {
        Self { slots: Vec::new(), held: 0, limit }
    }

    /// How many slots are not free.
    pub fn held(&self) -> u64 {
        self.held
    }

    #[inline]
    pub fn get(&self, id: TensorId) -> Result<&Live<T>> {
        match self.slots.get(id.0 as usize) {
            Some(Some(entry)) => entry.as_ref().map_err(Error::clone),
            _ => Err(unknown(id)),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: TensorId) -> Result<&mut Live<T>> {
        match self.slots.get_mut(id.0 as usize) {
            Some(Some(entry)) => entry.as_mut().map_err(|cause| cause.clone()),
            _ => Err(unknown(id)),
        }
    }

    /// Frees the slot and returns what it held.
    #[inline]
    pub fn remove(&mut self, id: TensorId) -> Slot<T> {
        let entry = self.slots.get_mut(id.0 as usize)?.take();
        self.held -= u64::from(entry.is_some());
        entry
    }

    /// Fills a free slot, or the one just past the end.
    #[inline]
    pub fn insert(&mut self, id: TensorId, entry: Result<Live<T>>) -> Result<()> {
        let (index, len) = (id.0 as usize, self.slots.len());
        match self.slots.get_mut(index) {
            Some(slot @ None) => *slot = Some(entry),
            None if id.0 >= self.limit => return Err(TensorId::too_many(self.limit)),
            None if index == len => self.slots.push(Some(entry)),
            _ => return Err(Error::invalid(format!("tensor id {index} is not a free slot"))),
        }
        self.held += 1;
        Ok(())
    }
}

pub fn unknown(id: TensorId) -> Error {
    Error::invalid(format!("there is no tensor with id {}", id.0))
}
