//! The one way in for rings and datasets: it finds where a block's episodes start and end, and gives rows to a sink.

mod author;
mod continuity;
mod sink;
mod transitions;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::author::Author;
use self::author::{NOBODY, Start};
use self::continuity::Continuity;
pub use self::sink::{Adopted, Observation, Run, Sink};
use self::transitions::Doubts;
pub use self::transitions::{Autoreset, Suspect};
use crate::Result;
use crate::block::{BREAK, Block, CUT, FIRST, NO_OBS, SKIP, START, UNKNOWN_START, Values};
use crate::episode::{End, Tag};
use crate::error::fail;
use crate::layout::{Header, Layout, Role};

/// The most rows that a sink is given at once.
const RUN_ROWS: usize = 256;

/// What each step needs of its lane.
#[derive(Clone, Copy, Default)]
struct Tip {
    /// The header of the open episode's next step, without flags.
    next: Header,
    author: u64,
}

impl Tip {
    #[inline]
    fn is_open(self) -> bool {
        self.next != Header::default()
    }
}

/// The observation in a lane's last row.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LastObs {
    #[default]
    Unknown,
    /// A flag has ended its episode.
    Final,
    Inner,
}

impl LastObs {
    fn of(header: Header) -> LastObs {
        if header.no_obs() {
            LastObs::Unknown
        } else if header.ends_episode() {
            LastObs::Final
        } else {
            LastObs::Inner
        }
    }
}

/// What is needed of a lane only where episodes start and end.
#[derive(Default)]
struct LaneState {
    author: Option<Author>,
    last_obs: LastObs,
    /// The flag with which the last step ended its episode.
    just_ended: Option<End>,
    /// An earlier writer stored the last step.
    is_inherited: bool,
    /// That writer's episode was cut before its end.
    was_abandoned: bool,
    /// The open episode was cut to make way for a whole one, or by an error.
    was_interrupted: bool,
    /// A checksum of the first observation.
    start: Option<u32>,
    /// The policy and the task of the last episode.
    policy: u32,
    task: Option<u64>,
    /// The last call that named this lane.
    call: u64,
}

impl LaneState {
    /// The tag of an episode that is the rest of the last one.
    fn rest(&self) -> Tag {
        Tag { policy: self.policy, task: self.task, unknown_start: true, ..Tag::default() }
    }
}

pub struct Intake<S> {
    pub sink: S,
    layout: Arc<Layout>,
    tips: Vec<Tip>,
    lanes: Vec<LaneState>,
    /// It has the last observation of each lane, except where the lane has an author and the sink recalls.
    continuity: Continuity,
    /// How many lanes have an author.
    authored: usize,
    /// How many lanes have `just_ended`.
    just_ended: usize,
    doubts: Doubts,
    calls: u64,
    headers: Box<[Header; RUN_ROWS]>,
    /// Room for a call's marks, with those that the continuity check adds.
    marks: Vec<u8>,
}

impl<S: Sink> Intake<S> {
    pub fn new(sink: S, layout: Arc<Layout>, lanes: usize) -> Self {
        Intake {
            sink,
            tips: vec![Tip::default(); lanes],
            lanes: std::iter::repeat_with(LaneState::default).take(lanes).collect(),
            continuity: Continuity::new(&layout, lanes),
            layout,
            authored: 0,
            just_ended: 0,
            doubts: Doubts::default(),
            calls: 0,
            headers: Box::new([Header::default(); RUN_ROWS]),
            marks: Vec::new(),
        }
    }

    /// Starts again with another sink, and returns the old one. Authors go on from their own last observations.
    pub fn replace_sink(&mut self, sink: S) -> S {
        (0..self.lanes.len()).for_each(|lane| self.hand_over(lane));
        std::mem::replace(self, Intake::new(sink, self.layout.clone(), self.lanes.len())).sink
    }

    /// Stores an author's rows. A `START` row waits for its first step.
    ///
    /// A step whose episode is no longer open starts one from the author's last observation in that lane, with an
    /// unknown start. In a lane where the author has none, it goes on with what others have left unfinished.
    pub fn write(&mut self, block: &Block, author: &Author) -> Result<()> {
        self.admit_rows(block)?;
        self.check_observations(block, author)?;
        self.store(block, block.own_marks(), Some(author))
    }

    pub fn cut(&mut self, lane: usize) -> Result<()> {
        let state = &mut self.lanes[lane];
        (state.was_abandoned, state.was_interrupted) = (false, false);
        self.forget_end(lane);
        if self.tips[lane].is_open() {
            self.tips[lane].next = Header::default();
            self.sink.cut(lane)?;
            self.sink.settle();
        } else {
            self.sink.disown(lane);
        }
        Ok(())
    }

    fn forget_end(&mut self, lane: usize) {
        self.just_ended -= usize::from(self.lanes[lane].just_ended.take().is_some());
    }

    /// Admits the lanes that have a row.
    #[inline]
    fn admit_rows(&mut self, block: &Block) -> Result<()> {
        if block.all_marks() & SKIP == 0 {
            return self.admit(block.own_lanes());
        }
        let rows = block.rows.clone().filter(|&row| block.mark(row) & SKIP == 0);
        let lanes: Vec<usize> = rows.map(|row| block.lanes[row]).collect();
        if lanes.is_empty() { Ok(()) } else { self.admit(&lanes) }
    }

    #[inline]
    fn admit(&mut self, lanes: &[usize]) -> Result<()> {
        self.sink.admit(lanes)?;
        while let Some(adopted) = self.sink.adopted() {
            self.adopt(adopted);
        }
        Ok(())
    }

    #[cold]
    fn adopt(&mut self, Adopted { lane, header, obs, goes_on }: Adopted) {
        self.lanes[lane].is_inherited = true;
        self.lanes[lane].was_abandoned = !goes_on && !header.ends_episode();
        self.note_last_row(lane, header);
        if goes_on {
            self.tips[lane].next = header.next();
        }
        self.continuity.set(&self.layout, lane, &obs);
    }

    fn note_last_row(&mut self, lane: usize, header: Header) {
        self.lanes[lane].last_obs = LastObs::of(header);
        if header.terminated() || header.truncated() {
            self.lanes[lane].just_ended = Some(End::from_flags(header.terminated(), header.truncated()));
            self.just_ended += 1;
        }
    }

    /// Fails unless each step has an observation before it.
    #[inline]
    fn check_observations(&self, block: &Block, author: &Author) -> Result<()> {
        let has_one = |&lane: &usize| self.tips[lane].is_open() || self.can_begin(lane, author);
        if block.marks.is_empty() && block.own_lanes().iter().all(has_one) {
            return Ok(());
        }
        if block.own_marks().iter().filter(|&mark| mark & (START | SKIP) != 0).count() == block.rows.len() {
            return Ok(());
        }
        // Whether a lane has one, where a row of this block has changed that.
        let mut changed = BTreeMap::new();
        for (row, &lane) in block.rows.clone().zip(block.own_lanes()) {
            let mark = block.mark(row);
            let is_step = mark & (START | SKIP) == 0;
            if is_step && !changed.get(&lane).copied().unwrap_or_else(|| has_one(&lane)) {
                fail!(Invalid, "env {lane}: expected an episode's first observation before this step, got none");
            }
            if mark & (START | NO_OBS) != 0 && mark & SKIP == 0 {
                changed.insert(lane, mark & START != 0);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn can_begin(&self, lane: usize, author: &Author) -> bool {
        let may_go_on = match self.lanes[lane].last_obs {
            LastObs::Unknown => false,
            LastObs::Final => self.tips[lane].author == author.number,
            LastObs::Inner => true,
        };
        may_go_on || author.starts().contains_key(&lane)
    }

    /// Takes a lane from its author, who keeps the observation to go on from.
    fn hand_over(&mut self, lane: usize) {
        let Some(author) = self.lanes[lane].author.take() else { return };
        self.tips[lane].author = NOBODY;
        self.authored -= 1;
        if S::RECALLS {
            let Some(obs) = self.sink.recall(lane) else { return };
            self.continuity.set(&self.layout, lane, &obs);
        }
        if self.lanes[lane].last_obs != LastObs::Unknown {
            author.starts().entry(lane).or_insert_with(|| self.rest_of(lane));
        }
    }

    /// The start of an episode that goes on from the last observation of a lane without an author.
    fn rest_of(&self, lane: usize) -> Start {
        Start { tag: self.lanes[lane].rest(), values: self.continuity.get(&self.layout, lane) }
    }

    /// Stores the block's rows, with `marks` for them in place of its own. Transitions have no author.
    #[inline]
    fn store(&mut self, block: &Block, marks: &[u8], author: Option<&Author>) -> Result<()> {
        let mut row = block.rows.start;
        while row < block.rows.end {
            match self.store_some(block, row, marks.get(row - block.rows.start..).unwrap_or_default(), author) {
                Ok(count) => row += count,
                Err(error) => {
                    self.give_up(&block.lanes[row..block.rows.end]);
                    return Err(error);
                }
            }
        }
        self.sink.settle();
        Ok(())
    }

    /// The sink has failed, and these lanes may have lost a row. No episode goes on over that.
    #[cold]
    fn give_up(&mut self, lanes: &[usize]) {
        for &lane in lanes {
            let was_open = self.tips[lane].is_open();
            self.tips[lane].next = Header::default();
            // The first error is the one to report.
            let _ = self.sink.cut(lane);
            self.lanes[lane].was_interrupted |= was_open;
            self.lanes[lane].last_obs = LastObs::Unknown;
            if let Some(author) = &self.lanes[lane].author {
                author.starts().remove(&lane);
            }
        }
    }

    /// Stores `row`, and the plain steps that follow it. `marks` begin at `row`. Returns how many rows that were.
    #[inline(always)]
    fn store_some(&mut self, block: &Block, row: usize, marks: &[u8], author: Option<&Author>) -> Result<usize> {
        let (lane, mark) = (block.lanes[row], marks.first().copied().unwrap_or(0));
        let number = author.map_or(NOBODY, |author| author.number);
        let mut count = 1;
        if mark & (START | SKIP) == 0 {
            let tip = self.tips[lane];
            if !tip.is_open() || tip.author != number || mark & (FIRST | BREAK) != 0 {
                match author {
                    Some(author) => self.begin_for(author, lane)?,
                    None => self.begin_before(block, row, mark)?,
                }
            }
            count = self.count_steps(block, row, marks, number);
            let (lanes, headers) = (&block.lanes[row..row + count], &self.headers[..count]);
            let run = Run { lanes, headers, columns: block.columns, first: row };
            if !S::RECALLS && author.is_some() {
                self.continuity.keep(&self.layout, run);
            }
            if mark & NO_OBS == 0 {
                self.sink.store(run)?;
            } else {
                let mut columns = block.columns.to_vec();
                columns[..self.layout.obs_fields].fill(Values::default());
                self.sink.store(Run { columns: &columns, ..run })?;
            }
        } else if let (0, Some(author)) = (mark & SKIP, author) {
            self.keep_start(block, row, author)?;
        }
        if mark & CUT != 0 {
            self.cut(lane)?;
        }
        Ok(count)
    }

    /// Fills in the headers of the step at `row`, and of the next ones that only go on with an open episode.
    #[inline(always)]
    fn count_steps(&mut self, block: &Block, row: usize, marks: &[u8], author: u64) -> usize {
        let mut most = (block.rows.end - row).min(RUN_ROWS);
        let mut no_obs = false;
        if let Some((&mark, later)) = marks.split_first() {
            no_obs = mark & NO_OBS != 0;
            most = if mark & (NO_OBS | CUT) != 0 { 1 } else { 1 + count_plain(&later[..most - 1]) };
        }
        let flags = |field: usize| &block.columns[field].data[row..][..most];
        let (terminated, truncated) = (flags(self.layout.terminated), flags(self.layout.truncated));
        let (lanes, headers) = (&block.lanes[row..][..most], &mut self.headers[..most]);
        let (mut count, mut has_ends) = (0, no_obs);
        while count < most {
            let tip = &mut self.tips[lanes[count]];
            if !tip.is_open() || tip.author != author {
                break;
            }
            headers[count] = tip.next;
            tip.next = tip.next.next();
            if terminated[count] | truncated[count] != 0 {
                headers[count] = headers[count].with_flags(terminated[count] != 0, truncated[count] != 0);
                (tip.next, has_ends) = (Header::default(), true);
            }
            count += 1;
        }
        if has_ends {
            self.note_ends(&lanes[..count], no_obs);
        }
        count
    }

    /// Some of `headers` end an episode. With `no_obs` there is only one.
    #[inline(never)]
    fn note_ends(&mut self, lanes: &[usize], no_obs: bool) {
        if no_obs {
            self.headers[0] = self.headers[0].without_obs();
            self.tips[lanes[0]].next = Header::default();
        }
        for (index, &lane) in lanes.iter().enumerate() {
            if self.headers[index].ends_episode() {
                self.note_last_row(lane, self.headers[index]);
            }
        }
    }

    #[inline(never)]
    fn keep_start(&mut self, block: &Block, row: usize, author: &Author) -> Result<()> {
        let mut tag = block.origins.map_or_else(Tag::default, |origin| origin(row));
        tag.unknown_start |= block.mark(row) & UNKNOWN_START != 0;
        let values = first_row(&self.layout, block.columns, row).map(<[u8]>::to_vec).collect();
        author.starts().insert(block.lanes[row], Start { tag, values });
        self.cut(block.lanes[row])
    }

    /// Makes a lane the author's, with an open episode.
    #[inline(never)]
    fn begin_for(&mut self, author: &Author, lane: usize) -> Result<()> {
        let mut start = author.starts().remove(&lane);
        if start.is_none() || self.tips[lane].author != author.number {
            self.hand_over(lane);
            if start.is_none() {
                start = author.starts().remove(&lane);
            }
            if start.is_none() && !self.tips[lane].is_open() {
                start = Some(self.rest_of(lane));
            }
            self.lanes[lane].author = Some(author.clone());
            self.tips[lane].author = author.number;
            self.authored += 1;
        }
        match start {
            Some(Start { tag, values }) => self.begin(lane, &tag, values.iter().map(Vec::as_slice)),
            None => Ok(()),
        }
    }

    /// Starts an episode with the observation before a transition.
    #[inline(never)]
    fn begin_before(&mut self, block: &Block, row: usize, mark: u8) -> Result<()> {
        let (lane, layout) = (block.lanes[row], self.layout.clone());
        let state = &mut self.lanes[lane];
        let mut tag = match block.origins {
            Some(origin) => origin(row),
            None if mark & FIRST != 0 => Tag::default(),
            None if state.was_interrupted => state.rest(),
            None => Tag { unknown_start: state.was_abandoned && mark & BREAK == 0, ..Tag::default() },
        };
        tag.unknown_start |= mark & UNKNOWN_START != 0;
        if state.start.is_none() && !block.is_compared {
            state.start = Some(transitions::fingerprint(&layout, block.before, row));
        }
        self.begin(lane, &tag, first_row(&layout, block.before, row))
    }

    /// Cuts a lane's open episode, and stores the first row of another, whose first step must follow.
    fn begin<'a>(&mut self, lane: usize, tag: &Tag, values: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        if self.tips[lane].is_open() {
            self.tips[lane].next = Header::default();
            self.sink.cut(lane)?;
        }
        self.forget_end(lane);
        let state = &mut self.lanes[lane];
        (state.is_inherited, state.was_abandoned, state.was_interrupted) = (false, false, false);
        (state.policy, state.task, state.last_obs) = (tag.policy, tag.task, LastObs::Inner);

        let values: Vec<(&[u8], [usize; 1])> = values.map(|value| (value, [value.len()])).collect();
        let mut columns = vec![Values::default(); self.layout.fields.len()];
        for (column, (data, ends)) in columns.iter_mut().zip(&values) {
            *column = Values { data, ends };
        }
        let header = Header::first(tag.unknown_start);
        self.sink.begin(lane, tag);
        self.sink.store(Run { lanes: &[lane], headers: &[header], columns: &columns, first: 0 })?;
        self.tips[lane].next = header.next();
        Ok(())
    }
}

/// The values of `row` that an episode's first row has, and nothing for the other fields.
fn first_row<'a>(layout: &'a Layout, columns: &'a [Values], row: usize) -> impl Iterator<Item = &'a [u8]> {
    layout.fields.iter().zip(columns).map(move |(field, values)| match field.role {
        Role::Obs | Role::Info => values.get(field, row),
        Role::Step => &[],
    })
}

/// How many of the first marks say nothing about a step that goes on with an open episode.
#[inline]
fn count_plain(marks: &[u8]) -> usize {
    let is_plain = |mark: &u8| mark & !UNKNOWN_START == 0;
    let (chunks, _) = marks.as_chunks::<16>();
    let plain = 16 * chunks.iter().take_while(|chunk| is_plain(&chunk.iter().fold(0, |all, mark| all | mark))).count();
    plain + marks[plain..].iter().take_while(|mark| is_plain(mark)).count()
}
