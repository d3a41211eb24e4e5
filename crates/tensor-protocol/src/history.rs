//! Codes a batch against the earlier ones, so that a repeated step costs only what has changed.
//!
//! This works on bytes and knows nothing of ops, so what is decoded is always what was sent. A
//! general compressor would match each layer of a step with the one before it, and pay for every
//! weight's id; here only long matches count, and those are with the same layer of an earlier step.

use serde::{Deserialize, Serialize};
use tensor_ir::Result;

use crate::{HEAD_LIMIT, violation};

/// How far back a match may lie. A side holds up to twice this, and one batch.
const REACH: usize = 128 << 10;
/// The bytes by which a match is found, and how far apart those are that can be found.
const KEY: usize = 32;
const STEP: usize = 8;
/// After a change, the match before it goes on if this many bytes agree.
const RESUMED: usize = 6;
const SLOTS: usize = 1 << 14;

/// Bytes, as what is new in them and what was there before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    new: Vec<u8>,
    /// Each is a count of new bytes, and after those a distance back and a length to copy from there.
    /// The rest of `new` comes last.
    matches: Vec<[u32; 3]>,
}

/// The latest bytes of one direction's batches. Both ends have the same.
#[derive(Debug, Default)]
pub struct History {
    bytes: Vec<u8>,
    /// For the sender: by a key's hash, where in `bytes` it last began.
    positions: Vec<u32>,
}

fn slot(bytes: &[u8], at: usize) -> Option<usize> {
    let (words, _) = bytes.get(at..at + KEY)?.as_chunks::<8>();
    let mix = |hash: u64, word: &[u8; 8]| {
        (hash.rotate_left(29) ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    Some((words.iter().fold(0, mix) >> (64 - SLOTS.ilog2())) as usize)
}

fn common(a: &[u8], b: &[u8]) -> usize {
    let whole =
        16 * a.as_chunks::<16>().0.iter().zip(b.as_chunks().0).take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

impl History {
    fn forget(&mut self) {
        if self.bytes.len() > 2 * REACH {
            let gone = self.bytes.drain(..self.bytes.len() - REACH).len();
            self.positions
                .iter_mut()
                .for_each(|position| *position = position.saturating_sub(gone as u32));
        }
    }

    /// Adds `batch`, and gives it as the other end's [`decode`](Self::decode) takes it.
    pub fn encode(&mut self, batch: &[u8]) -> Delta {
        self.forget();
        let (Self { bytes, positions }, mut delta) = (self, Delta::default());
        positions.resize(SLOTS, 0);
        let (mut at, mut distance) = (bytes.len(), 0);
        let (mut unmatched, mut indexed) = (at, at);
        bytes.extend_from_slice(batch);
        while at < bytes.len() {
            let length = |distance: usize| match distance {
                1..=REACH if distance <= at => common(&bytes[at..], &bytes[at - distance..]),
                _ => 0,
            };
            let found =
                slot(bytes, at).map_or(0, |slot| at.saturating_sub(positions[slot] as usize));
            let (mut len, same) = (length(found), length(distance));
            if len >= KEY && len > same {
                distance = found;
            } else {
                len = if same >= RESUMED { same } else { 0 };
            }
            if len > 0 {
                let is_repeat = |back: &usize| {
                    at - back >= distance && bytes[at - back] == bytes[at - back - distance]
                };
                let start = at - (1..=at - unmatched).take_while(is_repeat).count();
                delta.new.extend_from_slice(&bytes[unmatched..start]);
                delta
                    .matches
                    .push([start - unmatched, distance, at + len - start].map(|it| it as u32));
                unmatched = at + len;
            }
            at += len.max(1);
            while indexed < at
                && let Some(slot) = slot(bytes, indexed)
            {
                positions[slot] = indexed as u32;
                indexed += STEP;
            }
        }
        delta.new.extend_from_slice(&bytes[unmatched..]);
        delta
    }

    /// Adds the batch that `delta` stands for, and gives it.
    pub fn decode(&mut self, delta: &Delta) -> Result<&[u8]> {
        self.forget();
        let (bytes, mut new) = (&mut self.bytes, &delta.new[..]);
        let (start, wrong) =
            (bytes.len(), || violation("a batch does not follow from the earlier ones"));
        let copied: u64 = delta.matches.iter().map(|[_, _, len]| u64::from(*len)).sum();
        if copied + new.len() as u64 > HEAD_LIMIT as u64 {
            return Err(violation("a batch is too long"));
        }
        for [count, distance, len] in
            delta.matches.iter().map(|numbers| numbers.map(|it| it as usize))
        {
            bytes.extend_from_slice(new.split_off(..count).ok_or_else(wrong)?);
            let from = bytes
                .len()
                .checked_sub(distance)
                .filter(|_| (1..=REACH).contains(&distance))
                .ok_or_else(wrong)?;
            // A match may run into its own bytes, and then repeats them.
            let end = bytes.len() + len;
            while bytes.len() < end {
                bytes.extend_from_within(from..bytes.len().min(from + end - bytes.len()));
            }
        }
        bytes.extend_from_slice(new);
        Ok(&bytes[start..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_decoded_is_what_was_sent_and_neither_side_grows() {
        let (mut sender, mut receiver, mut random) =
            (History::default(), History::default(), fastrand::Rng::with_seed(1));
        let mut batch = Vec::new();
        for step in 0..3000 {
            if step % 50 == 0 {
                let (kinds, period) = (random.u8(1..), random.usize(1..9000));
                let pattern: Vec<_> = (0..period).map(|_| random.u8(..kinds)).collect();
                batch = pattern.into_iter().cycle().take(random.usize(1..9000)).collect();
            }
            let (changes, at) = (random.usize(..3), random.usize(..batch.len()));
            batch.splice(at..at, (0..changes).map(|_| random.u8(..)));
            let delta = sender.encode(&batch);
            assert!(receiver.decode(&delta).unwrap() == batch);
            assert!(sender.bytes.len().max(receiver.bytes.len()) <= 2 * REACH + batch.len());
            assert!(step % 50 == 0 || delta.new.len() < 200, "step {step}: {delta:?}");
        }
    }

    #[test]
    fn a_delta_that_reaches_outside_is_refused() {
        for matches in [[9, 1, 1], [1, 2, 1], [1, 0, 1], [1, 1, u32::MAX]] {
            assert!(
                History::default().decode(&Delta { new: vec![7], matches: vec![matches] }).is_err()
            );
        }
    }
}
