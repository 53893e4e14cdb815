//! Each row is the workers, the needs and `workers.max`, and then the plan in words.

use proptest::prelude::*;

use super::*;
use crate::ids::AgentId;

const LONG: Duration = Duration::from_secs(60);

fn home(agent: &str) -> HomeId {
    HomeId { agent: AgentId::new(agent), caller: None }
}

/// Such as "a busy due": its agent, and what sets it apart from a worker that has just become idle.
fn worker((id, words): (usize, &&str)) -> WorkerState {
    let has = |word: &str| words.split(' ').skip(1).any(|it| it == word);
    let loads = [("watched", Load::Watched), ("busy", Load::Busy), ("asking", Load::OpenEnded)];
    WorkerState {
        id: WorkerId(id as u64),
        home: home(&words[..1]),
        phase: Phase::ALL
            .into_iter()
            .find(|it| words.contains(&it.label()))
            .unwrap_or(Phase::Serving),
        load: loads.into_iter().find(|(word, _)| has(word)).map_or(Load::Idle, |(_, load)| load),
        age: if has("young") { Duration::ZERO } else { LONG },
        unused_for: if has("unused") { LONG } else { Duration::from_secs(id as u64) },
        idle_timeout: (!has("warm")).then_some(LONG),
        has_schedules: has("schedule"),
        due: has("due").then_some(Reason::Memory),
    }
}

fn need(words: &&str) -> Need {
    let reasons = [Reason::Watch, Reason::Memory];
    Need {
        home: home(&words[..1]),
        reason: reasons
            .into_iter()
            .find(|it| words.contains(&it.to_string()))
            .unwrap_or(Reason::Task),
        waited: if words.contains("patient") { LONG } else { Duration::ZERO },
    }
}

type Row = (&'static [&'static str], &'static [&'static str], usize, &'static str);

fn check(rows: &[Row]) {
    for (workers, needs, max, expected) in rows {
        let states: Vec<_> = workers.iter().enumerate().map(worker).collect();
        let Plan { start, stop, drain } =
            plan(&states, &needs.iter().map(need).collect::<Vec<_>>(), *max);
        let steps: Vec<_> =
            (start.iter().map(|(home, why)| format!("start {} ({why})", home.agent)))
                .chain(stop.iter().map(|(id, why)| format!("stop {} ({why})", id.0)))
                .chain(drain.iter().map(|id| format!("drain {}", id.0)))
                .collect();
        assert_eq!(steps.join(", "), *expected, "{workers:?} {needs:?}");
    }
}

#[test]
fn only_an_idle_worker_times_out() {
    check(&[
        (&["a unused"], &[], 8, "stop 0 (idle)"),
        (&["a"], &[], 8, ""),
        (&["a unused warm", "b unused schedule", "c unused watched"], &[], 8, ""),
        (&["a unused busy", "b unused asking"], &[], 8, ""),
    ]);
}

#[test]
fn a_full_pool_makes_room_with_its_least_used_idle_worker() {
    check(&[
        (&["a"], &["b", "c"], 2, "start b (task), stop 0 (room)"),
        (&["a", "b", "c watched"], &["d"], 3, "stop 1 (room)"),
        (&["a busy", "b watched"], &["c"], 2, "stop 1 (room)"),
        (&["a watched", "b busy"], &["c watch patient"], 2, ""),
        (&["a stopping", "b"], &["c"], 2, ""),
        (&["a stopping"], &["a"], 2, ""),
        (&["a warm", "b schedule", "c asking"], &["d patient"], 3, ""),
    ]);
}

#[test]
fn a_busy_worker_is_drained_for_someone_who_has_waited() {
    check(&[
        (&["a busy"], &["b"], 1, ""),
        (&["a busy young"], &["b patient"], 1, ""),
        (&["a busy young", "b busy", "c busy warm"], &["d patient"], 3, "drain 1"),
        (&["a busy", "b busy"], &["c patient", "d patient"], 2, "drain 1, drain 0"),
    ]);
}

#[test]
fn a_replacement_overlaps_where_it_can() {
    check(&[
        (&["a busy due"], &["a memory"], 2, "start a (memory)"),
        (&["a busy due", "a starting"], &["a memory"], 3, ""),
        (&["a busy due", "b"], &["a memory"], 2, "stop 1 (room)"),
        (&["a busy due"], &["a memory"], 1, "drain 0"),
        (&["a asking due"], &["a memory"], 1, ""),
        (&["a warm due"], &["a memory"], 1, "stop 0 (memory)"),
        (&["a due"], &["a memory"], 2, "stop 0 (memory)"),
        (&["a due"], &["a memory"], 1, "stop 0 (memory)"),
        (&["a busy schedule due"], &["a memory"], 2, "drain 0"),
        (&["a superseded watched due", "b superseded asking"], &[], 8, "stop 0 (memory)"),
    ]);
}

proptest! {
    #[test]
    fn no_plan_passes_the_limit_or_stops_work(
        workers in prop::collection::vec(
            "[a-d]( starting| superseded| stopping)?( watched| busy| asking)?( warm| unused)?( schedule)?( due)?",
            0..5,
        ),
        needs in prop::sample::subsequence(vec!["a patient", "b", "c watch", "d memory", "e"], 0..5),
        room in 0..3_usize,
    ) {
        let words: Vec<_> = workers.iter().map(String::as_str).collect();
        let states: Vec<_> = words.iter().enumerate().map(worker).collect();
        let made = plan(&states, &needs.iter().map(need).collect::<Vec<_>>(), states.len() + room);
        prop_assert!(made.start.len() <= room);
        for (id, _) in made.stop {
            prop_assert!(states[id.0 as usize].load <= Load::Watched);
        }
    }
}
