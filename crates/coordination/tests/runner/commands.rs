//! The commands of a script. `tests/scripts/README.md` lists them.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::cluster::{Cluster, GroupMember, Worker};
use crate::files::File;
use crate::instance::{Condition, Instance};
use anabranch_coordination::member::{ProcessConfig, RegistryChange};
use anabranch_coordination::{
    CatalogChange, ControlAction, DrainStatus, HeldAs, PhaseReport, PhaseStatus, Placement, Role, TaskKey,
    TopologyEntry, WorkerId,
};
use anabranch_types::{Mixture, Name, ProcessId, Topic};

const PARK_TIMEOUT: Duration = Duration::from_secs(30);

/// How many phases a rebuild can have.
const PHASES: usize = 6;

pub type Result<T = ()> = std::result::Result<T, String>;

/// A command's `key=value` words. The command removes those that it knows.
pub struct Options<'a>(pub BTreeMap<&'a str, &'a str>);

pub fn run(cluster: &mut Cluster, line: &str) -> Result {
    let words: Vec<_> = line.split_whitespace().filter(|word| !word.contains('=')).collect();
    let mut options = Options(line.split_whitespace().filter_map(|word| word.split_once('=')).collect());
    match words[..] {
        // The setting.
        ["topic", name] => {
            cluster.inputs.partitions.insert(Topic::new(name), options.or("partitions", 1)?);
        }
        ["file", name] => cluster.files.push(File::parse(name, &mut options)?),
        ["set"] => cluster.inputs.warmup_config.max_warmups = parse(options.required("max-warmups")?)?,
        ["given", task] => given(cluster, task, &mut options)?,
        ["given-state", name, task] => {
            let state = state_of(cluster, task)?;
            instance(cluster, name)?.disk.extend(state);
        }

        // Instances and their files.
        ["start", ref names @ ..] => start(cluster, names, &mut options)?,
        ["stop", name] => {
            instance(cluster, name)?.is_running = false;
            if cluster.instances[name].config.is_static {
                set_away(cluster, name, true);
            } else {
                cluster.group.retain(|(instance, _), _| instance != name);
                cluster.has_membership_changed = true;
            }
        }
        ["connect", name] => cluster.reconnect(&worker(cluster, name)?),
        ["stall", name] if instance(cluster, name)?.config.is_static => set_away(cluster, name, true),
        ["wake", name] => {
            set_away(cluster, name, false);
            cluster.has_membership_changed = true;
        }
        ["lose-disk", name] => {
            // The process id is stored with the state.
            let instance = instance(cluster, name)?;
            instance.disk.clear();
            instance.retired.clear();
            instance.config.process.0 += 100;
        }
        ["add", names, ref files @ ..] => names.split(',').try_for_each(|name| add(cluster, name, files))?,
        ["remove", names, topology] => names.split(',').try_for_each(|name| remove(cluster, name, topology))?,
        ["request", name, action, topology] => request(cluster, name, action, topology)?,

        // Time and rounds.
        ["wait", time] => cluster.now += Duration::from_secs(parse(time.trim_end_matches('s'))?),
        ["settle"] => {
            cluster.settle()?;
            cluster.show();
        }
        ["prepare"] => {
            let printed = cluster.output.len();
            cluster.settle()?;
            cluster.output.truncate(printed);
            cluster.instances.values_mut().for_each(|instance| instance.log.clear());
        }
        ["round"] => ["join", "sync"].into_iter().try_for_each(|half| run(cluster, half))?,
        ["join"] => {
            cluster.announce_rejoins();
            cluster.join();
        }
        ["sync"] => {
            cluster.sync();
            cluster.show();
        }

        // What workers and the runtime find.
        ["task", name, task, state] => {
            let condition = instance(cluster, name)?.conditions.entry(task.into()).or_default();
            match state {
                "restoring" => (condition.is_restoring, condition.lag) = (true, None),
                "restored" => condition.is_restoring = false,
                "committing" => condition.is_committing = true,
                "committed" => condition.is_committing = false,
                "failed" => condition.has_failed = true,
                _ => return Err(format!("a task cannot be `{state}`")),
            }
        }
        ["lag", name, task, lag] => {
            instance(cluster, name)?.conditions.entry(task.into()).or_default().lag = Some(parse(lag)?);
        }
        ["fence", name] => {
            let ((name, worker), now) = (worker(cluster, name)?, cluster.now);
            let members = &mut instance(cluster, &name)?.members;
            members.lose_tasks(worker, members.member(worker).ownership_epoch(), "it was fenced", now);
        }
        ["process", name] => {
            let instance = instance(cluster, name)?;
            instance.uncommitted = Some(instance.members.member(0).ownership_epoch());
        }
        ["commit", name] => {
            let instance = instance(cluster, name)?;
            let epoch = instance.uncommitted.take().ok_or("`commit` must follow `process`")?;
            let line = match instance.members.member(0).commit_generation(epoch) {
                Some(generation) => format!("{name} commits its work in generation {generation}"),
                None => format!("{name} may not commit its work"),
            };
            cluster.output.push(line);
        }
        ["drain", topology, status @ ("empty" | "stalled")] => {
            let status = if status == "empty" { DrainStatus::Empty } else { DrainStatus::Stalled };
            cluster.inputs.drains.insert(Name::new(topology), status);
            tell_leader(cluster)?;
        }
        ["phase", topology, status, ref why @ ..] => {
            let status = match status {
                "finished" => PhaseStatus::Finished,
                "unfinished" => PhaseStatus::Unfinished,
                "held-up" => PhaseStatus::HeldUp(why.join(" ")),
                _ => return Err(format!("a phase cannot be `{status}`")),
            };
            let rebuild = entry(cluster, topology)?.rebuild.ok_or(format!("`{topology}` is not being rebuilt"))?;
            let report = PhaseReport { build: rebuild.build, phase: rebuild.phase, status, counts: Default::default() };
            cluster.inputs.rebuilds.insert(Name::new(topology), report);
            tell_leader(cluster)?;
        }
        ["finish", topology] => {
            let printed = cluster.output.len();
            for _ in 0..PHASES {
                if entry(cluster, topology)?.rebuild.is_some() {
                    run(cluster, &format!("phase {topology} finished"))?;
                    cluster.settle()?;
                }
            }
            let lines = cluster.output.split_off(printed);
            cluster.output.extend(lines.into_iter().filter(|line| line.starts_with("the leader")));
        }
        ["deletions", state @ ("fail" | "work")] => cluster.deletes_garbage = state == "work",
        ["gone", topic] => {
            cluster.facts.gone.insert(Topic::new(topic), format!("topic `{topic}` has lost its oldest records"));
        }
        ["idleness", step] => {
            cluster.facts.mixed.insert(Name::new(step), Mixture::Idleness);
        }
        ["fault", name, topology, ref why @ ..] => {
            let layout = entry(cluster, topology)?.layout;
            instance(cluster, name)?.members.set_fault(&Name::new(topology), layout, why.join(" ").into());
        }
        ["forget-revision", topology] => {
            let json = serde_json::json!({ "layout": entry(cluster, topology)?.layout });
            let description = serde_json::from_value(json).map_err(|error| error.to_string())?;
            cluster.catalog.apply(CatalogChange::Description(description));
        }

        // Output.
        ["show"] => cluster.show(),
        ["log", name] => {
            let log = std::mem::take(&mut instance(cluster, name)?.log);
            let log = if log.is_empty() { vec!["nothing".to_owned()] } else { log };
            cluster.output.extend(log.iter().map(|line| format!("log of {name}: {line}")));
        }
        ["subscription", name] => show_subscription(cluster, name)?,
        ["stored"] => cluster.output.extend(cluster.stored.iter().map(|stored| format!("the log has {stored}"))),
        ["catalog", topology] => show_entry(cluster, topology),
        _ => return Err(format!("`{line}` is not a command")),
    }
    cluster.work();
    options.0.keys().next().map_or(Ok(()), |key| Err(format!("`{}` has no option `{key}`", words[0])))
}

/// Starts instances. One that ran before has its earlier settings, files and disk.
fn start(cluster: &mut Cluster, names: &[&str], options: &mut Options<'_>) -> Result {
    let (workers, is_static) = (options.or("workers", 1)?, options.or("static", false)?);
    let standbys: Option<u32> = options.0.remove("standbys").map(parse).transpose()?;
    let late: Option<u16> = options.0.remove("late").map(parse).transpose()?;
    for &name in names {
        let process = cluster.instances.len() as u64 + 1;
        let earlier = cluster.instances.remove(name).unwrap_or_else(|| {
            let (process, boot, name, park_timeout) = (ProcessId(process), process << 32, name.into(), PARK_TIMEOUT);
            let (url, standbys) = (None, 0);
            Instance::new(ProcessConfig { process, boot, name, url, workers, is_static, standbys, park_timeout })
        });
        let (boot, standbys) = (earlier.config.boot + 1000, standbys.unwrap_or(earlier.config.standbys));
        let mut instance = Instance::new(ProcessConfig { boot, standbys, ..earlier.config });
        instance.disk = earlier.disk;
        // The state directory also keeps the definitions that an edit has replaced.
        let replaced = cluster.files.iter().filter(|file| earlier.retired.contains(&*file.name));
        let retired = replaced.map(|file| RegistryChange::Retire(file.definition())).collect();
        instance.members.change_definitions(retired, &cluster.catalog, cluster.now);
        instance.retired = earlier.retired;
        let workers = instance.config.workers;
        cluster.instances.insert(name.into(), instance);
        add(cluster, name, &earlier.files.values().map(String::as_str).collect::<Vec<_>>())?;
        cluster.work();

        for worker in (0..workers).filter(|worker| Some(*worker) != late).map(|worker| (name.to_owned(), worker)) {
            let is_known = cluster.group.contains_key(&worker);
            if is_known {
                cluster.reconnect(&worker);
            } else {
                cluster.group.insert(worker, GroupMember::default());
                cluster.has_membership_changed = true;
            }
        }
    }
    Ok(())
}

/// Has the leader start a round, as the runtime does when it finds something that the leader waits for.
fn tell_leader(cluster: &mut Cluster) -> Result {
    let mut running = cluster.instances.values_mut().filter(|instance| instance.is_running);
    running.find(|instance| instance.members.leads()).ok_or("no instance leads")?.members.start_round();
    Ok(())
}

fn set_away(cluster: &mut Cluster, name: &str, is_away: bool) {
    for (_, member) in cluster.group.iter_mut().filter(|((instance, _), _)| instance == name) {
        member.is_away = is_away;
    }
}

fn add(cluster: &mut Cluster, name: &str, files: &[&str]) -> Result {
    let instance = cluster.instances.get_mut(name).ok_or(format!("there is no instance `{name}`"))?;
    let mut changes = Vec::new();
    for &name in files {
        let file = cluster.files.iter().find(|file| *file.name == name).ok_or(format!("there is no file `{name}`"))?;
        let replaced = instance.files.insert(file.layout.topology.clone(), name.into());
        instance.retired.extend(replaced.filter(|replaced| replaced != name));
        changes.push(RegistryChange::Define(file.definition()));
    }
    if instance.is_running {
        instance.members.change_definitions(changes, &cluster.catalog, cluster.now);
    }
    Ok(())
}

fn remove(cluster: &mut Cluster, name: &str, topology: &str) -> Result {
    let instance = cluster.instances.get_mut(name).ok_or(format!("there is no instance `{name}`"))?;
    instance.files.remove(topology).ok_or(format!("{name} has no file for `{topology}`"))?;
    let changes = vec![RegistryChange::Remove(Name::new(topology))];
    instance.members.change_definitions(changes, &cluster.catalog, cluster.now);
    Ok(())
}

fn request(cluster: &mut Cluster, name: &str, action: &str, topology: &str) -> Result {
    let description = format!("{action} {topology}");
    let action = match action {
        "pause" => ControlAction::Pause,
        "resume" => ControlAction::Resume,
        "reset" => ControlAction::Reset(None),
        "purge" => ControlAction::Purge,
        "resize" => ControlAction::Resize,
        "rebuild" => ControlAction::Rebuild { force: false },
        "force-rebuild" => ControlAction::Rebuild { force: true },
        _ => return Err(format!("`{action}` is not a request")),
    };
    let incarnation = entry(cluster, topology)?.incarnation;
    let request = instance(cluster, name)?.members.request(&Name::new(topology), Some(incarnation), action);
    cluster.requests.push((name.into(), description, request));
    Ok(())
}

/// Puts one task in a situation that would take many rounds to reach: sets its target, and has the members hold it as
/// the options say. No other copy of it is left, in memory or on disk.
fn given(cluster: &mut Cluster, task: &str, options: &mut Options<'_>) -> Result {
    let (mut entry, key) = find_task(cluster, task)?;
    let mut target = Vec::new();
    for name in options.required("target")?.split(',') {
        let (name, worker) = worker(cluster, name)?;
        target.push(WorkerId { process: cluster.instances[&name].config.process, worker });
    }
    let placements = entry.target.as_mut().ok_or("the topology has no tasks")?;
    placements[usize::from(key.stage)][key.partition as usize] =
        Placement { active: target.remove(0), standbys: target, is_pending: false };
    cluster.catalog.apply(CatalogChange::Topology(Arc::new(entry)));

    let state = state_of(cluster, task)?;
    for instance in cluster.instances.values_mut() {
        instance.conditions.remove(task);
    }
    cluster.force_roles(key, &BTreeMap::new());
    cluster.instances.values_mut().for_each(|instance| instance.disk.retain(|stored| !state.contains(stored)));

    let (mut roles, mut kept) = (BTreeMap::new(), BTreeMap::new());
    for (name, hold) in std::mem::take(&mut options.0) {
        let (hold, lag) = hold.split_once(':').map_or((hold, None), |(hold, lag)| (hold, Some(lag)));
        let role = match hold {
            "running" | "restoring" | "closing" => Role::Active,
            "standby" => Role::Standby,
            "warm-up" => Role::Warmup,
            _ => return Err(format!("a task cannot be held as `{hold}`")),
        };
        let (is_restoring, is_committing) = (hold == "restoring", hold == "closing");
        let condition = Condition { lag: lag.map(parse).transpose()?, is_restoring, is_committing, has_failed: false };
        let worker = worker(cluster, name)?;
        instance(cluster, &worker.0)?.conditions.insert(task.into(), condition);
        kept.extend((!is_committing).then(|| (worker.clone(), role)));
        roles.insert(worker, role);
    }
    // A closing task is one that was granted and then revoked.
    cluster.force_roles(key, &roles);
    cluster.force_roles(key, &kept);
    cluster.instances.values_mut().for_each(|instance| instance.log.clear());
    Ok(())
}

/// Prints what a member said when it last joined.
fn show_subscription(cluster: &mut Cluster, name: &str) -> Result {
    let sent = cluster.group.get(&worker(cluster, name)?).and_then(|member| member.subscription.clone());
    let sent = sent.ok_or(format!("{name} has not joined"))?;
    let mut lines = Vec::new();
    if let Some(process) = &sent.process {
        let mut known: Vec<_> = process.known.iter().map(|layout| cluster.name_of(*layout)).collect();
        known.sort_unstable();
        lines.push(format!("knows {}", if known.is_empty() { "no topology".into() } else { known.join(", ") }));
        let overdue = process.overdue.iter().filter_map(|index| cluster.catalog.entry_at(*index));
        lines.extend(overdue.map(|entry| format!("has had {} parked for the park timeout", entry.name)));
    }
    for (key, hold) in &sent.held {
        let id = cluster.catalog.entry_at(key.topology).and_then(|entry| entry.task_id(*key));
        let lag = hold.lag().map_or("unknown lag".to_owned(), |lag| format!("lag {lag}"));
        let hold = match hold {
            HeldAs::Running => "running".to_owned(),
            HeldAs::Starting(_) => format!("not started, with {lag}"),
            HeldAs::Releasing => "still closing".to_owned(),
            HeldAs::Standby(_) => format!("a standby with {lag}"),
            HeldAs::Warmup(_) => format!("a warm-up with {lag}"),
            HeldAs::FailedWarmup => "a failed warm-up".to_owned(),
        };
        lines.push(format!("holds {} as {hold}", id.ok_or("a held task is not in the catalog")?));
    }
    cluster.output.extend(lines.iter().map(|line| format!("{name} reported that it {line}")));
    Ok(())
}

fn show_entry(cluster: &mut Cluster, topology: &str) {
    let Ok(entry) = entry(cluster, topology) else { return cluster.output.push(format!("catalog: no {topology}")) };
    let mut facts = vec![format!("the layout is that of {}", cluster.name_of(entry.layout))];
    if let Some(next) = &entry.next {
        let stalled = if next.is_stalled { ", but the drain has stalled" } else { "" };
        facts.push(format!("the leader wants {}{stalled}", cluster.name_of(next.layout)));
    }
    if let Some(rebuild) = &entry.rebuild {
        facts.push(format!("{} of {} is {}", rebuild.build, cluster.name_of(rebuild.layout), rebuild.phase));
        facts.extend(rebuild.held_up.iter().map(|why| format!("it is held up: {why}")));
        facts.extend(rebuild.awaits_copies.then(|| "it waits for copies to catch up".to_owned()));
        facts.extend(rebuild.is_old_lost.then(|| "the old version cannot run".to_owned()));
    }
    facts.extend(entry.queued.map(|layout| format!("{} is next", cluster.name_of(layout))));
    facts.extend(entry.renamed_to.iter().map(|name| format!("{topology} was renamed to {name}")));
    for (layout, lost) in &entry.refused {
        let file = cluster.name_of(*layout);
        facts.extend(lost.iter().map(|(step, why)| format!("{file} is refused because of {step}: {why}")));
    }
    facts.extend(entry.retained_state.keys().map(|step| format!("the state of {step} is retained")));
    facts.extend(entry.target.is_none().then(|| format!("{topology} has no tasks")));
    cluster.output.extend(facts.iter().map(|fact| format!("catalog: {fact}")));
}

fn instance<'a>(cluster: &'a mut Cluster, name: &str) -> Result<&'a mut Instance> {
    cluster.instances.get_mut(name).ok_or(format!("there is no instance `{name}`"))
}

/// `a.1` is the second worker of `a`, and `a` alone is its first.
fn worker(cluster: &Cluster, name: &str) -> Result<Worker> {
    let (instance, number) = name.split_once('.').unwrap_or((name, "0"));
    let worker = (instance.to_owned(), parse(number)?);
    cluster.group.contains_key(&worker).then_some(worker).ok_or(format!("`{name}` is not in the group"))
}

fn entry(cluster: &Cluster, topology: &str) -> Result<TopologyEntry> {
    let entry = cluster.catalog.entry(&Name::new(topology)).ok_or(format!("the catalog has no `{topology}`"))?;
    Ok(TopologyEntry::clone(entry))
}

fn find_task(cluster: &Cluster, task: &str) -> Result<(TopologyEntry, TaskKey)> {
    let entry = entry(cluster, task.split('/').next().unwrap_or_default())?;
    let is_named = |key: &TaskKey| entry.task_id(*key).is_some_and(|id| id.to_string() == task);
    let key = entry.placements().map(|(key, _)| key).find(is_named).ok_or(format!("there is no task `{task}`"))?;
    Ok((entry, key))
}

/// What `task` keeps on disk.
fn state_of(cluster: &Cluster, task: &str) -> Result<Vec<(Name, Name, u32)>> {
    let (entry, key) = find_task(cluster, task)?;
    let stage = cluster.catalog.layout(entry.layout).and_then(|layout| layout.stages.values().nth(key.stage.into()));
    let steps = stage.into_iter().flat_map(|stage| stage.state.keys());
    Ok(steps.map(|step| (entry.storage().owner(step).clone(), step.clone(), key.partition)).collect())
}

pub fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| format!("`{text}` is not a valid value here"))
}

impl<'a> Options<'a> {
    pub fn required(&mut self, key: &str) -> Result<&'a str> {
        self.0.remove(key).ok_or(format!("`{key}=` is missing"))
    }

    pub fn or<T: FromStr>(&mut self, key: &str, default: T) -> Result<T> {
        self.0.remove(key).map_or(Ok(default), parse)
    }
}
