//! A session's tensors, by id.

use tensor_ir::{Error, Meta, Result, TensorId};

use crate::{MemoryBudget, Reservation, heap};

/// The slots that a session gets however full the memory is, and the step in which more are counted.
const STEP: usize = 128;
/// About the bytes that a backend's handles to one tensor take on the heap.
const HANDLES: u64 = 384;
/// A message up to this long fits in what is counted for the handles.
const SHORT_MESSAGE: u64 = 256;
/// The freed handles that one which is left may keep from going back to the system, by lying in
/// their pages.
const PINNED: usize = 32;
/// The table shrinks by no fewer slots than this, so the steps of a loop leave it as it is.
const WORTH_SHRINKING: usize = 8 << 10;

pub struct Live<T> {
    pub meta: Meta,
    pub tensor: T,
    /// Made by `Empty` and not yet used, so that writing bytes into it changes nothing else.
    pub writable: bool,
}

/// The failure that stands in for a tensor, with what counts its message if that is long.
struct Poison(Error, #[allow(dead_code, reason = "it counts until dropped")] Option<Reservation>);

/// A slot is free, holds a tensor, or holds the failure that stands in for one.
type Slot<T> = Option<Result<Live<T>, Poison>>;

pub struct Table<T> {
    slots: Vec<Slot<T>>,
    held: u64,
    limit: u32,
    /// The highest id so far, plus one. There may be fewer slots.
    ids: usize,
    budget: MemoryBudget,
    /// How many slots are counted, each with the handles of a tensor. A free one counts too, since
    /// the heap keeps the place of its last tensor's handles.
    room: usize,
    counted: Reservation,
    /// Why the table last could not grow.
    refusal: Option<Error>,
}

impl<T> Table<T> {
    /// A vector that doubles leaves as much behind on the heap as it has.
    const SLOT_BYTES: u64 = 2 * size_of::<Slot<T>>() as u64 + HANDLES;

    pub fn new(limit: u32, budget: MemoryBudget) -> Self {
        let mut counted = budget.overhead();
        counted.resize(STEP as u64 * Self::SLOT_BYTES);
        Self {
            slots: Vec::new(),
            held: 0,
            limit,
            ids: 0,
            budget,
            room: STEP,
            counted,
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
            Some(Some(entry)) => entry.as_ref().map_err(|poison| poison.0.clone()),
            _ => Err(absent(&self.refusal, id)),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: TensorId) -> Result<&mut Live<T>> {
        match self.slots.get_mut(id.0 as usize) {
            Some(Some(entry)) => entry.as_mut().map_err(|poison| poison.0.clone()),
            _ => Err(absent(&self.refusal, id)),
        }
    }

    /// Frees the slot and returns what it held.
    #[inline]
    pub fn remove(&mut self, id: TensorId) -> Option<Result<Live<T>>> {
        let entry = self.slots.get_mut(id.0 as usize)?.take()?;
        self.held -= 1;
        Some(entry.map_err(|poison| poison.0))
    }

    /// Frees the slot. A tensor that the table had no room for has none, through no fault of the client.
    #[inline]
    pub fn discard(&mut self, id: TensorId) -> Result<()> {
        let may_be_refused = self.refusal.is_some() && (id.0 as usize) < self.ids;
        if self.remove(id).is_some() || may_be_refused { Ok(()) } else { Err(unknown(id)) }
    }

    /// Fills a free slot, or the one just past the end.
    #[inline]
    pub fn insert(&mut self, id: TensorId, entry: Result<Live<T>>) -> Result<()> {
        let index = id.0 as usize;
        let entry = entry.map_err(|cause| self.poison(cause));
        match self.slots.get_mut(index) {
            Some(slot @ None) => *slot = Some(entry),
            None if id.0 >= self.limit => return Err(TensorId::too_many(self.limit)),
            None if index <= self.ids => {
                self.grow_to(index)?;
                self.slots.push(Some(entry));
            }
            _ => return Err(Error::invalid(format!("tensor id {index} is not a free slot"))),
        }
        self.held += 1;
        Ok(())
    }

    #[cold]
    fn poison(&mut self, cause: Error) -> Poison {
        let len = cause.to_string().len() as u64;
        if len <= SHORT_MESSAGE {
            return Poison(cause, None);
        }
        let mut counted = self.budget.overhead();
        match counted.grow(2 * len) {
            Ok(()) => Poison(cause, Some(counted)),
            Err(refusal) => Poison(refusal, None),
        }
    }

    /// Makes the slots before `index`, with room for that one.
    fn grow_to(&mut self, index: usize) -> Result<()> {
        self.ids = self.ids.max(index + 1);
        if index >= self.room {
            let room = (index + 1).next_multiple_of(STEP);
            if let Err(cause) = self.counted.grow((room - self.room) as u64 * Self::SLOT_BYTES) {
                return Err(self.refusal.insert(cause.context("too many tensors")).clone());
            }
            self.room = room;
        }
        self.slots.resize_with(index, || None);
        Ok(())
    }

    /// Gives memory back once most of the tensors are gone.
    #[inline]
    pub fn shrink(&mut self) {
        let pinned = self.held as usize * PINNED;
        let most = (self.room / 2).min(self.room.saturating_sub(WORTH_SHRINKING));
        if pinned >= most {
            return;
        }
        while self.slots.pop_if(|slot| slot.is_none()).is_some() {}
        let room = pinned.max(self.slots.len()).max(1).next_multiple_of(STEP);
        if room <= most {
            self.slots.shrink_to_fit();
            heap::freed((self.room - room) as u64 * Self::SLOT_BYTES);
            self.counted.resize(room as u64 * Self::SLOT_BYTES);
            self.room = room;
        }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        self.slots = Vec::new();
        heap::freed(self.counted.bytes());
    }
}

#[cold]
fn absent(refusal: &Option<Error>, id: TensorId) -> Error {
    refusal.clone().unwrap_or_else(|| unknown(id))
}

pub fn unknown(id: TensorId) -> Error {
    Error::invalid(format!("there is no tensor with id {}", id.0))
}
