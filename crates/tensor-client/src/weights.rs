//! Loads weights through a server's store: hashes first, and then only the bytes that it lacks.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use tensor_compute::{Fetch, Reply, Routes, Source};
use tensor_ir::{Dims, Error, Meta, Result};
use tensor_protocol::{Block, Message, violation};
use tensor_router::{RouterTensor, RunnerClient};
use tensor_store::WeightData;

use crate::RemoteChannel;
use crate::session::Session;

/// What a browser is told when the store would make it wait.
pub(crate) const NATIVE_ONLY: &str = "only a native program can use a server's weight store";

/// The blocks in one `Offer`, which fit a head.
const OFFER_LEN: usize = 4096;
/// Past a tebibyte of blocks, a session forgets what it has asked.
const REMEMBERED: usize = 1 << 20;

/// Whether the store holds each block that was offered. If it no longer does, it fetches that.
#[derive(Default)]
pub(crate) struct Held(HashMap<Block, bool>);

/// The store of a session's server.
pub struct RemoteStore<'a> {
    pub(crate) client: &'a RunnerClient,
    pub(crate) session: &'a Arc<Session>,
    held: &'a parking_lot::Mutex<Held>,
}

pub(crate) fn blocks(weight: &WeightData) -> Result<impl Iterator<Item = (u64, Block)>> {
    let hashes = weight.hashes()?;
    Ok(weight.blocks().zip(hashes).map(|((offset, len), &hash)| (offset, Block { hash, len })))
}

impl<'a> RemoteStore<'a> {
    /// The store behind `client`; none for a device in this process, or a server without one.
    pub fn of(client: &'a RunnerClient) -> Result<Option<Self>> {
        let Some(channel) = client.channel_as::<RemoteChannel>() else { return Ok(None) };
        let session = channel.session()?;
        Ok(session.store.as_ref().map(|held| Self { client, session, held }))
    }

    /// Learns, in one round trip, which blocks of `weights` the store holds.
    pub fn offer(&self, weights: &[WeightData]) -> Result<()> {
        let Held(held) = &mut *self.held.lock();
        if held.len() > REMEMBERED {
            held.clear();
        }
        let (mut unknown, mut seen) = (Vec::new(), HashSet::new());
        for weight in weights.iter().filter(|weight| weight.publication().is_none()) {
            let blocks = blocks(weight)?.map(|(_, block)| block);
            unknown.extend(blocks.filter(|block| !held.contains_key(block) && seen.insert(*block)));
        }
        let ask = |blocks: &[Block]| {
            let offer = |request| Message::Offer { request, blocks: blocks.into() };
            self.client.ask(Vec::new(), |reply| self.session.ask(reply, offer))
        };
        let answers: Vec<_> = unknown.chunks(OFFER_LEN).map(ask).collect();
        for (blocks, answer) in unknown.chunks(OFFER_LEN).zip(answers) {
            let answer = tensor_router::wait(answer, NATIVE_ONLY)?;
            if answer.len() != blocks.len() {
                return Err(violation("it answered another offer"));
            }
            held.extend(blocks.iter().copied().zip(answer.into_iter().map(|byte| byte == 1)));
        }
        Ok(())
    }

    /// Whether that is known already, of all of `weights`.
    pub fn was_offered(&self, weights: &[WeightData]) -> Result<bool> {
        let Held(held) = &*self.held.lock();
        for weight in weights.iter().filter(|weight| weight.publication().is_none()) {
            if !blocks(weight)?.all(|(_, block)| held.contains_key(&block)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A tensor of `meta`, whose elements are those of `parts` in turn. `progress` is told of each
    /// block's bytes.
    pub fn load(
        &self,
        parts: &[WeightData],
        meta: Meta,
        progress: &dyn Fn(u64),
    ) -> Result<RouterTensor> {
        self.client.channel().info()?.check_dtype(&"upload", meta.dtype)?;
        let published = parts.first().and_then(WeightData::publication);
        if parts.iter().any(|part| part.publication() != published) {
            return Err(Error::invalid(
                "a published weight joins only those of its own checkpoint",
            ));
        }
        self.offer(parts)?;
        let (mut held, mut digest) = (self.held.lock(), blake3::Hasher::new());
        for part in parts {
            let (stored, quantize) = part.stored();
            blocks(part)?.for_each(|(_, block)| block.add_to(&mut digest, stored.dtype, quantize));
        }

        self.client.wait_for_credit()?;
        let (_, offered, reply) =
            self.session.offer(Arc::new(Joined(parts.into())), Routes::ANY, Box::new(IgnoredReply));
        let (dims, digest) = (Dims::from_slice(&meta.shape), digest.finalize().into());
        let load = Message::Load {
            dims,
            dtype: meta.dtype,
            digest,
            offered,
            published: published.map(String::from),
        };
        self.session.connection().queue(load, Bytes::new());
        let sent = parts.iter().try_for_each(|part| self.send(&mut held, part, progress));
        // A load that stops halfway is ended too, which frees its memory.
        let mut reply = Some(reply);
        let end = |id| {
            if let Some(reply) = reply.take() {
                self.session.ask(reply, |request| Message::Loaded { request, id });
            }
        };
        let made = self.client.make(meta, end);
        if let Some((reply, cause)) = reply.zip(made.as_ref().err()) {
            reply.finish(Err(cause.clone()));
        }
        sent.and(made)
    }

    fn send(&self, Held(held): &mut Held, part: &WeightData, progress: &dyn Fn(u64)) -> Result<()> {
        let (connection, (Meta { dtype, .. }, quantize)) =
            (self.session.connection(), part.stored());
        for (offset, block) in blocks(part)? {
            self.client.wait_for_credit()?;
            let is_there = part.publication().is_some() || held.get(&block) == Some(&true);
            let bytes = if is_there { Vec::new() } else { part.read(offset, block.len)? };
            connection.queue(
                Message::Block { block, dtype, quantize, len: bytes.len() as u32 },
                bytes.into(),
            );
            if !is_there {
                held.insert(block, true);
                connection.flush();
            }
            progress(u64::from(block.len) * part.bytes() / part.stored().0.bytes());
        }
        Ok(())
    }
}

/// The bytes of a weight's parts in turn, for a server whose store has lost a block.
struct Joined(Vec<WeightData>);

impl Source for Joined {
    fn fetch(&self, mut offset: u64, len: u32) -> Fetch {
        let part = self
            .0
            .iter()
            .find(|part| offset.checked_sub(part.bytes()).map(|rest| offset = rest).is_none());
        let part = part.filter(|part| u64::from(len) <= part.bytes() - offset).cloned();
        Box::pin(async move {
            part.ok_or_else(|| Error::invalid("a fetch is outside its weight"))?
                .read(offset, len)
                .map(Bytes::from)
        })
    }
}

/// A load that fails poisons its tensor, so nothing awaits its answer.
struct IgnoredReply;

impl Reply for IgnoredReply {
    fn data(&mut self, _: Bytes) {}

    fn finish(self: Box<Self>, _: Result<tensor_compute::Answer>) {}
}
