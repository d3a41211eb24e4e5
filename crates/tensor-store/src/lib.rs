//! Weights, known by the hashes of their blocks, and the store in which a server keeps them.
//!
//! `docs/weight-store.md` has the format.

pub mod catalogue;
#[cfg(feature = "disk")]
mod disk;
mod weight;

#[cfg(feature = "disk")]
pub use disk::{Publication, Readable, StoreEntry, WeightStore};
pub use weight::WeightData;
