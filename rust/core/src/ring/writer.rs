//! The writing side of a ring's lanes.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::geometry::CONTROL_WORDS;
use super::heap::{Appender, Usage};
use super::ids::Ids;
use super::{Ring, Slots};
use crate::episode::Tag;
use crate::error::{At, fail};
use crate::intake::{Adopted, Observation, Run, Sink};
use crate::layout::Place;
use crate::os::{self, ByteLocks};
use crate::view::Spot;
use crate::{Error, Result, racy};

/// The lock on byte `i` of the file is the claim on lane `i`. This one keeps claims apart from marking it clean.
pub(super) const GATE: Range<u64> = super::MAX_LANES as u64..super::MAX_LANES as u64 + 1;
pub(super) const UPDATES: Range<u64> = GATE.end..GATE.end + 1;

/// On its first lap, a lane asks for a huge page each time it has written this much, or a quarter.
/// It saves 500 page faults and
/// speeds up sampling, while a lane that is hardly used takes hardly any memory.
const HUGE_PAGE_INTERVAL: usize = 64 << 10;

/// Up to so many lanes, the next row of each stays in the cache from one step until the next.
const CACHED_LANES: usize = 256;
/// With more, the row of the lane that comes so many later is asked for.
const LANES_AHEAD: usize = 12;
/// Or else they are streamed, which pays for its two fences from this many rows on.
const LEAST_STREAMED_ROWS: usize = 16;
/// A row is put together this many rows before it is streamed, so that loading it waits for no store.
const STAGED_ROWS: usize = 4;

const UNCLAIMED: &str = "a lane is claimed before it is written";

/// Where the next row of a claimed lane goes.
#[derive(Clone, Copy)]
struct Cursor {
    position: u64,
    slot: u64,
    /// The position at which to ask for huge pages next.
    next_growth: u64,
}

/// Writes the lanes that it has claimed. It claims each at its first use, and holds it until `release` or death.
pub struct Writer {
    ring: Arc<Ring>,
    locks: Option<ByteLocks>,
    cursors: Vec<Option<Cursor>>,
    /// For each lane that it has claimed, one for each heap.
    appenders: Vec<Vec<Appender>>,
    usage: Usage,
    claimed_lanes: usize,
    ids: Ids,
    adopted: Vec<Adopted>,
    /// The highest position that it has published.
    furthest: u64,
    generation: u64,
    filler: racy::Filler,
    /// Room for the rows that are being put together for streaming.
    staged: Vec<AtomicU64>,
    /// For each row that is being streamed, its index among the slots of all lanes and its position in its lane.
    places: Vec<(usize, u64)>,
    /// It is there while a block is written whose values live on a device.
    pub slots: Option<Slots>,
}

impl Writer {
    pub fn new(ring: Arc<Ring>) -> Writer {
        let cursors = vec![None; ring.lanes()];
        let appenders = std::iter::repeat_with(Vec::new).take(ring.lanes()).collect();
        let filler = racy::Filler::new(ring.layout.in_row(), ring.layout.row_size / 8);
        Writer {
            ring,
            locks: None,
            cursors,
            appenders,
            usage: Usage::default(),
            claimed_lanes: 0,
            ids: Ids::default(),
            adopted: Vec::new(),
            furthest: 0,
            generation: os::generation(),
            filler,
            staged: Vec::new(),
            places: Vec::new(),
            slots: None,
        }
    }

    /// One of several that share the lanes among them.
    pub fn handle(ring: Arc<Ring>) -> Writer {
        let mut writer = Writer::new(ring);
        writer.ids.is_handle = true;
        writer
    }

    /// One of the same kind, which has claimed nothing.
    pub fn renewed(&self) -> Writer {
        if self.ids.is_handle { Writer::handle(self.ring.clone()) } else { Writer::new(self.ring.clone()) }
    }

    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// Whether this is a forked child's copy, whose claims stayed with the parent.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.generation != os::generation()
    }

    /// Cuts the open episodes and gives up the lanes. The last writer of a file leaves it safe from power loss.
    pub fn release(&mut self) -> Result<()> {
        if self.is_forked() {
            return Ok(());
        }
        (0..self.cursors.len()).try_for_each(|lane| self.cut(lane))?;
        self.settle();
        self.cursors.fill(None);
        self.claimed_lanes = 0;
        let backing = &self.ring.backing;
        let locks = self.locks.take();
        if backing.in_file() {
            let locks = locks.map_or_else(|| backing.locks(), Ok)?;
            let alone = locks.lock(GATE).and_then(|()| locks.try_lock(0..GATE.start)).at(&backing.path)?;
            if alone {
                backing.mark_clean().at(&backing.path)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn claim(&mut self, lanes: &[usize]) -> Result<()> {
        let backing = &self.ring.backing;
        let locks = match &mut self.locks {
            Some(locks) => locks,
            none => none.insert(backing.locks()?),
        };
        let mut wanted: Vec<usize> = lanes.iter().copied().filter(|&lane| self.cursors[lane].is_none()).collect();
        wanted.sort_unstable();
        wanted.dedup();
        let byte = |lane: usize| lane as u64..lane as u64 + 1;
        let lock_all = || -> io::Result<Option<usize>> {
            for (taken, &lane) in wanted.iter().enumerate() {
                if !locks.try_lock(byte(lane))? {
                    wanted[..taken].iter().try_for_each(|&lane| locks.unlock(byte(lane)))?;
                    return Ok(Some(lane));
                }
            }
            backing.mark_dirty().map(|()| None)
        };
        if backing.in_file() {
            locks.lock(GATE).at(&backing.path)?;
        }
        let refused = lock_all();
        locks.unlock(GATE).at(&backing.path)?;
        if let Some(lane) = refused.at(&backing.path)? {
            fail!(Busy, "env {lane} of this buffer already has a live writer: close that one first");
        }
        self.ids.claim(&self.ring, &wanted, self.claimed_lanes == 0);
        self.claimed_lanes += wanted.len();
        for lane in wanted {
            let position = self.ring.control(lane).lane.readable().end;
            self.cursors[lane] = Some(Cursor {
                position,
                slot: position % self.ring.lane_capacity(),
                next_growth: growth_after(&self.ring, position),
            });
            self.appenders[lane] = self.ring.geometry.heaps.iter().map(|_| Appender::default()).collect();
            let (view, loaded_at) = (self.ring.view(), self.ring.control(lane).loaded_at.swap(0, Relaxed));
            let state = view.lane(lane).state;
            let mut goes_on = false;
            if state.oldest < position {
                let (header, obs) = (view.lane(lane).header(position - 1), view.observation(lane, position - 1)?);
                goes_on = loaded_at == position && !state.cut && !header.ends_episode();
                self.adopted.push(Adopted { lane, header, obs, goes_on });
            }
            if !goes_on {
                // Whatever episode an earlier writer left open is over.
                self.cut(lane)?;
            }
        }
        self.settle();
        Ok(())
    }

    /// Chooses one of `lanes` for a whole episode of `rows` rows, and claims it.
    ///
    /// That is `preferred`, unless the episode would overwrite rows there while another lane has room or older rows.
    /// Otherwise it is the lane with the fewest rows written, of those that no other writer has.
    pub fn claim_for_episode(&mut self, lanes: &[usize], preferred: Option<usize>, rows: u64) -> Result<usize> {
        let capacity = self.ring.lane_capacity();
        if rows > capacity && self.ring.lanes() > 1 {
            fail!(
                Invalid,
                "episode: expected at most {} steps, which is what one env's share of the buffer holds, got {}. \
                 Make the buffer with a larger capacity= or a smaller num_envs=",
                capacity - 1,
                rows - 1
            );
        }
        let head = |lane: usize| self.ring.control(lane).lane.readable().end;
        let mut choices = lanes.to_vec();
        choices.sort_by_cached_key(|&lane| (head(lane), Some(lane) != preferred));
        if let (Some(preferred), Some(&emptiest)) = (preferred, choices.first()) {
            let mut limit = capacity;
            if head(emptiest) + rows > capacity {
                limit += head(emptiest);
            }
            if head(preferred) + rows <= limit {
                choices.insert(0, preferred);
            }
        }
        let mut refusal = Error::Invalid("envs: expected at least one env, got none".into());
        for lane in choices {
            match self.admit(&[lane]) {
                Err(busy @ Error::Busy(_)) => refusal = busy,
                outcome => return outcome.map(|()| lane),
            }
        }
        Err(refusal)
    }

    #[inline]
    fn cursor(&self, lane: usize) -> Cursor {
        self.cursors[lane].expect(UNCLAIMED)
    }

    #[inline(never)]
    fn store_slots(&mut self, run: Run) {
        let mut slots = self.slots.take().expect("the caller has looked");
        self.store_rows(Run { columns: &slots.take(run), ..run });
        self.slots = Some(slots);
    }

    #[inline]
    fn store_rows(&mut self, run: Run) {
        if run.lanes.len() >= LEAST_STREAMED_ROWS && self.cursors.len() > CACHED_LANES {
            return self.store_many(run);
        }
        self.store_plainly(run);
    }

    /// Streams each stretch of rising lanes, in which no lane has two rows, if it is long enough.
    fn store_many(&mut self, run: Run) {
        let mut rest = run;
        while !rest.lanes.is_empty() {
            let rising;
            (rising, rest) = rest.split_at(1 + rest.lanes.windows(2).take_while(|pair| pair[0] < pair[1]).count());
            racy::with_stores(
                #[inline(always)]
                |stores| {
                    if stores.can_stream() && rising.lanes.len() >= LEAST_STREAMED_ROWS && !self.has_large_fields() {
                        self.stream(stores, rising);
                    } else {
                        self.store_plainly(rising);
                    }
                },
            );
        }
    }

    #[inline]
    fn has_large_fields(&self) -> bool {
        !self.ring.geometry.planes.is_empty() || !self.ring.geometry.heaps.is_empty()
    }

    #[inline(never)]
    fn store_plainly(&mut self, run: Run) {
        racy::with_stores(
            #[inline(always)]
            |stores| self.store_each(stores, run),
        );
    }

    /// Announces, copies and publishes each row in turn.
    #[inline(always)]
    fn store_each(&mut self, stores: racy::Stores, run: Run) {
        let has_large_fields = self.has_large_fields();
        let (ring, cursors) = (&*self.ring, &mut self.cursors[..]);
        let (protocol, table, capacity) = (ring.protocols(), ring.rows(), ring.lane_capacity());
        let (row_size, mut furthest) = (ring.layout.row_size, self.furthest);
        let values = self.filler.bind(|field| run.columns[field].data, run.first, run.lanes.len());
        for (row, (&lane, header)) in run.lanes.iter().zip(run.headers).enumerate() {
            let cursor = cursors[lane].as_mut().expect(UNCLAIMED);
            let (index, position) = cursor.take(lane, capacity);
            let (words, protocol) = (&table[index * (row_size / 8)..][..row_size / 8], protocol(lane));
            protocol.announce(position + 1);
            words[0].store(header.0, Relaxed);
            values.fill(stores, words, row);
            if has_large_fields {
                let value = |field| run.value(&ring.layout, field, row);
                write_planes(ring, index, value);
                if !ring.geometry.heaps.is_empty() {
                    let spot = Spot { track: lane, at: position };
                    self.usage.count_row(write_heaps(ring, &mut self.appenders[lane], spot, words, value));
                }
            }
            // An episode's first row is published only with its second, so every episode has a step.
            if header.timestep() > 0 {
                protocol.publish(position + 1);
                furthest = furthest.max(position + 1);
            }
            if position == cursor.next_growth {
                cursor.next_growth = grow(ring, index, position);
            }
            if cursors.len() <= CACHED_LANES {
                racy::prefetch_after(words.as_ptr_range().end.cast(), row_size);
            } else if let Some(Some(ahead)) = cursors.get(lane + LANES_AHEAD) {
                let index = (lane + LANES_AHEAD) * capacity as usize + ahead.slot as usize;
                racy::prefetch(table.as_ptr().cast::<u8>().wrapping_add(index * row_size), row_size);
            }
        }
        self.furthest = furthest;
    }

    /// Announces a step for each of some distinct lanes, streams them all, and then publishes them.
    #[inline(always)]
    fn stream(&mut self, stores: racy::Stores, run: Run) {
        let (ring, cursors, count) = (&*self.ring, &mut self.cursors[..], run.lanes.len());
        let (protocol, table, capacity) = (ring.protocols(), ring.rows(), ring.lane_capacity());
        let mut has_growth = false;
        self.places.clear();
        self.places.extend(run.lanes.iter().map(|&lane| {
            let cursor = cursors[lane].as_mut().expect(UNCLAIMED);
            let (index, position) = cursor.take(lane, capacity);
            has_growth |= position == cursor.next_growth;
            protocol(lane).announce(position + 1);
            (index, position)
        }));

        let row_words = ring.layout.row_size / 8;
        self.staged.resize_with(2 * STAGED_ROWS * row_words, AtomicU64::default);
        let values = self.filler.bind(|field| run.columns[field].data, run.first, run.lanes.len());
        let (places, staged) = (&self.places[..count], &self.staged[..]);
        let staged: [_; 2 * STAGED_ROWS] = std::array::from_fn(|row| &staged[row * row_words..][..row_words]);
        // The next run most likely has the next lanes, whose announcements then miss no cache.
        let next_lanes = std::ptr::from_ref(protocol(run.lanes[count - 1]).head).wrapping_add(CONTROL_WORDS);
        let stream = stores.stream().expect("the caller has asked");
        for row in 0..count + STAGED_ROWS {
            if let Some(header) = run.headers.get(row) {
                let words = staged[row % staged.len()];
                words[0].store(header.0, Relaxed);
                values.fill(stores, words, row);
                racy::ask(next_lanes.wrapping_add(row * CONTROL_WORDS).cast());
            }
            if let Some(ready) = row.checked_sub(STAGED_ROWS) {
                stream.copy(staged[ready % staged.len()], &table[places[ready].0 * row_words..][..row_words]);
            }
        }
        drop(stream);

        let mut furthest = self.furthest;
        for (&lane, &(index, position)) in run.lanes.iter().zip(places) {
            protocol(lane).publish(position + 1);
            furthest = furthest.max(position + 1);
            if has_growth && let Some(cursor) = cursors[lane].as_mut().filter(|it| it.next_growth == position) {
                cursor.next_growth = grow(ring, index, position);
            }
        }
        self.furthest = furthest;
    }
}

impl Cursor {
    /// Moves on. Returns the index of the row among the slots of all lanes, and its position in `lane`.
    #[inline(always)]
    fn take(&mut self, lane: usize, capacity: u64) -> (usize, u64) {
        let place = ((lane as u64 * capacity + self.slot) as usize, self.position);
        self.position += 1;
        self.slot = if self.slot + 1 == capacity { 0 } else { self.slot + 1 };
        place
    }
}

fn growth_after(ring: &Ring, position: u64) -> u64 {
    let last = ring.lane_capacity() - 1;
    let next = position + (HUGE_PAGE_INTERVAL.div_ceil(ring.layout.bytes_per_row()) as u64).min(last.div_ceil(4));
    if position < last { next.min(last) } else { u64::MAX }
}

/// Asks for huge pages around a row that has been written, and returns the position at which to ask again.
#[cold]
fn grow(ring: &Ring, index: usize, position: u64) -> u64 {
    let Ring { layout, geometry, backing, .. } = ring;
    backing.make_huge(geometry.rows + index * layout.row_size);
    for (start, field) in geometry.planes.iter().zip(layout.planes.iter().map(|&field| &layout.fields[field])) {
        if !field.variable {
            (0..field.stride())
                .step_by(os::HUGE_PAGE)
                .for_each(|offset| backing.make_huge(start + index * field.stride() + offset));
        }
    }
    growth_after(ring, position)
}

#[inline(never)]
fn write_planes<'a>(Ring { layout, geometry, backing, .. }: &Ring, index: usize, value: impl Fn(usize) -> &'a [u8]) {
    for (&start, &number) in geometry.planes.iter().zip(&layout.planes) {
        let (field, bytes) = (&layout.fields[number], value(number));
        let words = backing.words(start + index * field.stride(), field.stride() / 8);
        if field.variable {
            words[0].store(bytes.len() as u64, Relaxed);
            racy::write(&words[1..][..bytes.len().div_ceil(8)], bytes);
        } else {
            racy::write(words, bytes);
        }
    }
}

/// Returns the bytes that the values took.
#[inline(never)]
fn write_heaps<'a>(
    ring: &Ring,
    appenders: &mut [Appender],
    Spot { track, at }: Spot,
    row: &[AtomicU64],
    value: impl Fn(usize) -> &'a [u8],
) -> usize {
    let mut bytes = 0;
    for (heap, appender) in ring.geometry.heaps.iter().zip(appenders) {
        let Place::Heap { offset, .. } = ring.layout.fields[heap.field].place else { continue };
        let reference = appender.append(ring, heap, track, at, value(heap.field));
        racy::write(&row[offset / 8..][..2], bytemuck::bytes_of(&reference));
        bytes += appender.last_size();
    }
    bytes
}

impl Sink for Writer {
    const RECALLS: bool = true;

    #[inline]
    fn adopted(&mut self) -> Option<Adopted> {
        self.adopted.pop()
    }

    fn disown(&mut self, lane: usize) {
        let control = self.ring.control(lane);
        if let loaded_at @ 1.. = control.loaded_at.swap(0, Relaxed)
            && loaded_at == control.lane.readable().end
        {
            control.cut_at.store(loaded_at, Relaxed);
        }
    }

    #[inline]
    fn admit(&mut self, lanes: &[usize]) -> Result<()> {
        if self.is_forked() {
            fail!(Busy, "this writer's envs were claimed by the process that it was forked from");
        }
        self.usage.check(&self.ring, self.claimed_lanes)?;
        if self.claimed_lanes == self.cursors.len() || lanes.iter().all(|&lane| self.cursors[lane].is_some()) {
            return Ok(());
        }
        self.claim(lanes)
    }

    /// In a forked child, the parent may have overwritten the row.
    fn recall(&self, lane: usize) -> Option<Observation> {
        let at = self.cursors[lane]?.position.checked_sub(1)?;
        let obs = self.ring.view().observation(lane, at).ok()?;
        (self.ring.control(lane).lane.intact_from() <= at).then_some(obs)
    }

    fn begin(&mut self, lane: usize, tag: &Tag) {
        let position = self.cursor(lane).position;
        let episodes = self.ring.control(lane).episodes.load(Relaxed);
        let ring = &*self.ring;
        let id = self.ids.next(ring, lane, position.saturating_sub(episodes), self.claimed_lanes == ring.lanes());
        let control = ring.control(lane);
        // The record that this one replaces is of rows that the announcement gives up.
        control.lane.announce(position + 1);
        let mut ordinal = episodes;
        if ordinal > 0 && ring.record(lane, ordinal - 1)[0].load(Relaxed) == position {
            ordinal -= 1; // A killed writer began it, and published no row.
        }
        let policy = u64::from(tag.policy) | (u64::from(tag.seed.is_some()) << 32);
        let record = [position, id, tag.seed.unwrap_or(0), tag.task.map_or(0, |task| task + 1), policy];
        racy::write(ring.record(lane, ordinal), bytemuck::bytes_of(&record));
        control.episodes.store(ordinal + 1, Release);
    }

    #[inline]
    fn store(&mut self, run: Run) -> Result<()> {
        if self.slots.is_none() {
            self.store_rows(run);
        } else {
            self.store_slots(run);
        }
        Ok(())
    }

    #[inline]
    fn settle(&mut self) {
        // Readers of a few lanes look at each.
        if self.cursors.len() > super::view::FEW_LANES {
            self.ring.backing.furthest().fetch_max(self.furthest, Release);
            self.ring.backing.changes().fetch_add(1, Release);
        }
    }

    #[inline]
    fn may_wait(&self, lanes: &[usize], _bytes: usize) -> bool {
        self.ring.in_file() && lanes.first().is_some_and(|&lane| self.cursors[lane].is_none())
    }

    fn cut(&mut self, lane: usize) -> Result<()> {
        if let Some(cursor) = self.cursors[lane].filter(|_| !self.is_forked()) {
            self.ring.control(lane).cut_at.store(cursor.position, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.locks.is_some() {
            let _ = self.release();
        }
    }
}
