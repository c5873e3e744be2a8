//! The ids that batches give to steps. A source's own ids, [`View::step_id`], stay in the library and in saved states.
//!
//! An id that comes back must reach its own step or none, also after it was cut to 32 bits, as JAX does, and when it is
//! of another source of a mix.

use super::order::mix;
use crate::ring::Ring;
use crate::source::Source;
use crate::view::{STEP_ID_BITS, Spot, View};
use crate::{Error, Result, os};

/// The id of a cell that is not a step: -1, which stays so in 32 bits.
pub const PADDING: u64 = u64::MAX;

/// Whose steps a sampler takes, for a message.
pub const SOURCES: &str = "this sampler's sources";

const OWN_BITS: u64 = (1 << STEP_ID_BITS) - 1;
/// The ids of a dataset, and of a ring's first lane, are below this.
const PLAIN_IDS: u64 = 1 << 42;
const SIGN_OF_32_BITS: u64 = 1 << 31;
/// Every key has these bits, so that a scrambled id is far from the own ids of any source.
const KEY_BITS: u64 = (1 << (STEP_ID_BITS - 1)) | (PLAIN_IDS / 2);

/// Turns one source's own ids into a batch's, and back.
#[derive(Clone, Copy, Default)]
pub struct Naming {
    /// The source's number, above the bits of its own ids.
    tag: u64,
    /// Scrambles the own ids, or is 0.
    key: u64,
}

/// Makes an id that has upper bits negative in its lower 32, so that those alone name no step. It is its own inverse.
#[inline]
fn guarded(id: u64) -> u64 {
    if id < PLAIN_IDS { id } else { id ^ SIGN_OF_32_BITS }
}

fn key_of(ring: &Ring) -> u64 {
    (mix(ring.lineage(), 0) & OWN_BITS & !SIGN_OF_32_BITS) | KEY_BITS
}

impl Naming {
    /// One for each source of a sampler.
    ///
    /// A ring that takes updates is not told its place in a mix. So there each source's ids are scrambled by a key,
    /// and a ring knows its own by its key.
    pub fn of_sources(sources: &[&Source]) -> Vec<Naming> {
        let takes_updates = |source: &&Source| source.layout().fields.iter().any(|field| field.mutable);
        let has_keys = sources.len() > 1 && sources.iter().any(takes_updates);
        let naming = |(number, source): (u64, &&Source)| {
            let key = match source {
                _ if !has_keys => 0,
                Source::Ring(ring) => key_of(ring),
                Source::Dataset(_) => KEY_BITS,
            };
            Naming { tag: number << STEP_ID_BITS, key }
        };
        (0..).zip(sources).map(naming).collect()
    }

    #[inline]
    pub fn id(self, own: u64) -> u64 {
        guarded(self.tag | (own ^ self.key))
    }

    #[inline]
    pub fn own(self, id: u64) -> u64 {
        (guarded(id) & OWN_BITS) ^ self.key
    }

    /// The step of an id whose [`source_of`] is this source.
    #[inline]
    pub fn spot(self, view: &impl View, id: u64) -> Result<Spot> {
        view.spot(self.own(id)).map_err(|_| unknown(id, SOURCES))
    }
}

/// The number of the source that an id is of.
#[inline]
pub fn source_of(id: u64) -> usize {
    (id >> STEP_ID_BITS) as usize
}

#[cold]
pub fn unknown(id: u64, owner: &str) -> Error {
    let id = id as i64;
    let hint = match id {
        -1 => "That is the id of padding",
        ..0 => "Ids need all 64 bits, so keep them out of jax.jit and of casts to int32",
        _ => "Of a mix, each source has its own rows, which source_index tells",
    };
    Error::Invalid(format!("step_id: expected the id of a step of {owner}, got {id}. {hint}"))
}

/// A ring's own ids for those of a batch, whether that was drawn from the ring alone or from a mix. Padding stays.
pub fn own_ids(ring: &Ring, ids: &[u64]) -> Result<Vec<u64>> {
    os::check_memory(size_of_val(ids), "this many step ids")?;
    let view = ring.view();
    let mixed = Naming { tag: 0, key: key_of(ring) };
    let mut own = Vec::with_capacity(ids.len());
    for &id in ids {
        if id == PADDING {
            own.push(id);
            continue;
        }
        let spot = view.spot(guarded(id)).or_else(|_| mixed.spot(&view, id));
        own.push(view.step_id(spot.map_err(|_| unknown(id, "this buffer"))?));
    }
    Ok(own)
}
