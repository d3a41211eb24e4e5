//! Which sequence holds which block of the KV cache, and which prefixes the blocks still have.
//!
//! The blocks are a tree: one that is full is the parent of those that have continued it.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Parent {
    /// The start of a text. Long texts may have other keys than short ones that start alike.
    Start {
        is_long: bool,
    },
    Block(usize),
}

struct Block {
    parent: Parent,
    /// Those of its tokens that others may use.
    tokens: Vec<u32>,
    holders: usize,
    /// Its key among the idle ones, while nobody holds it.
    idle_since: u64,
}

/// The longest start of a text that the cache has.
#[derive(Debug, Default, PartialEq)]
pub struct Prefix {
    /// The full blocks, which can be shared.
    pub blocks: Vec<usize>,
    /// A block that starts with the tokens after those, and has to be copied.
    pub partial: Option<usize>,
    pub len: usize,
}

pub struct BlockPool {
    block_len: usize,
    blocks: Vec<Block>,
    /// Each block that is not free, by its parent.
    children: BTreeSet<(Parent, usize)>,
    free: Vec<usize>,
    /// Those that nobody holds, by when they were released. A child comes before its parent.
    idle: BTreeMap<u64, usize>,
    clock: u64,
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl BlockPool {
    pub fn new(block_len: usize) -> Self {
        let (blocks, children, free, idle) = Default::default();
        Self { block_len, blocks, children, free, idle, clock: 0 }
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// How many can be taken without forgetting a prefix.
    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// How many can be taken.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn grow(&mut self, count: usize) {
        let parent = Parent::Start { is_long: false };
        self.free.extend((self.len()..self.len() + count).rev());
        let block = || Block { parent, tokens: Vec::new(), holders: 0, idle_since: 0 };
        self.blocks.resize_with(self.len() + count, block);
    }

    pub fn find(&self, is_long: bool, text: &[u32]) -> Prefix {
        let mut prefix = Prefix::default();
        let mut parent = Parent::Start { is_long };
        loop {
            let children = self.children.range((parent, 0)..=(parent, usize::MAX));
            let rest = &text[prefix.len..];
            let matches = children.map(|(_, id)| (common_len(&self.blocks[*id].tokens, rest), *id));
            let Some((len @ 1.., id)) = matches.max() else { return prefix };
            prefix.len += len;
            if len < self.block_len {
                return Prefix { partial: Some(id), ..prefix };
            }
            prefix.blocks.push(id);
            parent = Parent::Block(id);
        }
    }

    /// Becomes one more holder of each of `blocks`.
    pub fn hold(&mut self, blocks: &[usize]) {
        for block in blocks {
            let block = &mut self.blocks[*block];
            if block.holders == 0 {
                self.idle.remove(&block.idle_since);
            }
            block.holders += 1;
        }
    }

    /// Adds an empty block to a sequence's `blocks`. If none is free, it is the one that has been idle
    /// the longest. One must be [available](Self::available).
    pub fn extend(&mut self, is_long: bool, blocks: &mut Vec<usize>) {
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1));
        let id = id.expect("the scheduler has reserved a block");
        let parent = blocks.last().map_or(Parent::Start { is_long }, |last| Parent::Block(*last));
        let block = &mut self.blocks[id];
        self.children.remove(&(block.parent, id));
        self.children.insert((parent, id));
        *block = Block { parent, tokens: Vec::new(), holders: 1, idle_since: 0 };
        blocks.push(id);
    }

    /// Notes that a sequence's `blocks` have `text`, or will once the steps that are queued have run.
    pub fn record(&mut self, blocks: &[usize], text: &[u32]) {
        for (id, tokens) in blocks.iter().zip(text.chunks(self.block_len)).rev() {
            let known = &mut self.blocks[*id].tokens;
            if known.len() == self.block_len {
                break;
            }
            known.extend_from_slice(tokens.get(known.len()..).unwrap_or_default());
        }
    }

    /// Gives up a sequence's `blocks`. What they have stays until their room is needed.
    pub fn release(&mut self, blocks: &[usize]) {
        for &id in blocks.iter().rev() {
            let block = &mut self.blocks[id];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.tokens.is_empty() {
                self.children.remove(&(block.parent, id));
                self.free.push(id);
            } else {
                self.clock += 1;
                block.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(pool: &mut BlockPool, text: &[u32]) -> Vec<usize> {
        let mut blocks = pool.find(false, text).blocks;
        pool.hold(&blocks);
        while 2 * blocks.len() < text.len() {
            pool.extend(false, &mut blocks);
        }
        pool.record(&blocks, text);
        blocks
    }

    #[test]
    fn a_prefix_is_found_to_the_token_and_only_among_texts_of_its_kind() {
        let mut pool = BlockPool::new(2);
        pool.grow(4);
        assert_eq!(stored(&mut pool, &[1, 2, 3, 4, 5]), [0, 1, 2]);
        let prefix =
            |blocks: &[usize], partial, len| Prefix { blocks: blocks.into(), partial, len };
        assert_eq!(pool.find(false, &[1, 2, 3, 9]), prefix(&[0], Some(1), 3));
        assert_eq!(pool.find(false, &[1, 2, 3, 4]), prefix(&[0, 1], None, 4));
        assert_eq!(pool.find(false, &[1, 2, 3, 4, 5, 6]), prefix(&[0, 1], Some(2), 5));
        assert_eq!(pool.find(false, &[3, 4]), Prefix::default());
        assert_eq!(pool.find(true, &[1, 2]), Prefix::default());
    }

    #[test]
    fn the_ends_of_the_oldest_texts_make_way_first_and_held_blocks_never() {
        let mut pool = BlockPool::new(2);
        pool.grow(4);
        let old = stored(&mut pool, &[1, 2, 3, 4]);
        let held = stored(&mut pool, &[1, 2, 5, 6]);
        let new = stored(&mut pool, &[7, 8]);
        assert_eq!((held[0], pool.available()), (old[0], 0));
        pool.release(&old);
        pool.release(&new);
        assert_eq!((pool.available(), pool.free()), (2, 0));
        assert_eq!(stored(&mut pool, &[9]), [old[1]]);
        let found = [&[1, 2, 3, 4][..], &[1, 2, 5, 6], &[7, 8]].map(|it| pool.find(false, it).len);
        assert_eq!(found, [2, 4, 2]);
    }
}
