//! A session's tensors, by id.

use tensor_ir::{Error, Meta, Result, TensorId};

use crate::{MemoryBudget, Reservation};

/// The slots that every session gets, and the step in which more are counted against its memory.
const SLOTS: usize = 1 << 14;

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
    /// The highest id so far, plus one. There are fewer slots if there was no memory for them.
    ids: usize,
    budget: MemoryBudget,
    counted: Vec<Reservation>,
    /// Why the table last could not grow.
    refusal: Option<Error>,
}

impl<T> Table<T> {
    pub fn new(limit: u32, budget: MemoryBudget) -> Self {
        Self {
            slots: Vec::new(),
            held: 0,
            limit,
            ids: 0,
            budget,
            counted: Vec::new(),
            refusal: None,
        }
    }

    /// How many slots are not free.
    pub fn held(&self) -> u64 {
        self.held
    }

    #[inline]
    pub fn get(&self, id: TensorId) -> Result<&Live<T>> {
        match self.slots.get(id.0 as usize) {
            Some(Some(entry)) => entry.as_ref().map_err(Error::clone),
            _ => Err(absent(&self.refusal, id)),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: TensorId) -> Result<&mut Live<T>> {
        match self.slots.get_mut(id.0 as usize) {
            Some(Some(entry)) => entry.as_mut().map_err(|cause| cause.clone()),
            _ => Err(absent(&self.refusal, id)),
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
        let index = id.0 as usize;
        match self.slots.get_mut(index) {
            Some(slot @ None) => *slot = Some(entry),
            None if id.0 >= self.limit => return Err(TensorId::too_many(self.limit)),
            None if index <= self.ids => self.grow_to(index, entry)?,
            _ => return Err(Error::invalid(format!("tensor id {index} is not a free slot"))),
        }
        self.held += 1;
        Ok(())
    }

    fn grow_to(&mut self, index: usize, entry: Result<Live<T>>) -> Result<()> {
        self.ids = self.ids.max(index + 1);
        while self.counted.len() < index / SLOTS {
            let counted = self.budget.reserve_on_host((SLOTS * size_of::<Slot<T>>()) as u64);
            let refused =
                |cause: Error| self.refusal.insert(cause.context("too many tensors")).clone();
            self.counted.push(counted.map_err(refused)?);
        }
        self.slots.resize_with(index, || None);
        self.slots.push(Some(entry));
        Ok(())
    }
}

#[cold]
fn absent(refusal: &Option<Error>, id: TensorId) -> Error {
    refusal.clone().unwrap_or_else(|| unknown(id))
}

pub fn unknown(id: TensorId) -> Error {
    Error::invalid(format!("there is no tensor with id {}", id.0))
}
