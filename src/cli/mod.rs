//! The command line, a thin user of the library's public API.
//!
//! Results go to standard output, and everything else to standard error. The exit status is 0 on success, 1 when the
//! work failed and 2 for wrong usage. Every flag has an `ANABRANCH_*` variable, a closed pipe ends a command quietly,
//! and no text of a user's reaches a terminal as a control sequence. Only commands that use a log start a runtime.

mod annotation;
mod change;
mod consume;
mod control;
mod data_file;
mod diff;
mod edit_effects;
mod eval;
mod excerpt;
mod failure;
mod formats;
mod graph;
mod history;
mod location;
mod logging;
mod measures;
mod output;
mod plan;
mod problem;
mod produce;
mod progress;
mod query;
mod redrive;
mod registry;
mod remote;
mod report;
mod run;
mod search;
mod setup;
mod sheet;
mod signals;
mod status;
mod tap;
mod terminal;
mod test;
mod top;
mod topics;
mod topology_file;
mod try_files;
mod units;
mod validate;
mod variables;
mod wording;

use std::process::ExitCode;

use anabranch::input::FileFormat;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};

use failure::{Failure, Outcome};

const DEFAULT_FOLDER: &str = "topologies";

const EXAMPLES: &str = "\
Examples:
  anabranch init && anabranch run
  anabranch status
  anabranch top
  anabranch test
  anabranch try revenue.yaml --input orders=orders.csv
  anabranch produce orders orders.jsonl --key value.id
  anabranch consume revenue --follow

Every flag can also be given by the ANABRANCH_* variable that its help names.
The exit status is 0 on success, 1 when the work failed, and 2 for wrong usage.";

/// A stateful, exactly-once stream processor whose topologies are added, edited and removed while it runs
#[derive(Parser)]
#[command(name = "anabranch", version, max_term_width = 120, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::LogArgs,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Produce(produce::Produce),
    Consume(consume::Consume),
    Topics(topics::Topics),
    Try(try_files::Try),
    Test(test::Test),
    Validate(validate::Validate),
    Plan(plan::Plan),
    Diff(diff::Diff),
    Graph(graph::Graph),
    Eval(eval::Eval),
    Status(status::Status),
    Top(top::Top),
    Add(change::Add),
    Remove(change::Remove),
    History(history::ShowHistory),
    Rollback(history::Rollback),
    Redrive(redrive::Redrive),
    #[command(flatten)]
    Control(control::Control),
    Query(query::Query),
    Tap(tap::Tap),
    #[command(flatten)]
    Setup(setup::Setup),
}

pub fn main() -> ExitCode {
    match parse().and_then(execute) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn parse() -> Outcome<Cli> {
    let matches = with_shared_rules(Cli::command()).try_get_matches().map_err(Failure::Arguments)?;
    let mut cli = Cli::from_arg_matches(&matches).map_err(Failure::Arguments)?;
    if let (Command::Query(query), Some((_, given))) = (&mut cli.command, matches.subcommand()) {
        query.choose_output(given);
    }
    Ok(cli)
}

fn execute(cli: Cli) -> Outcome {
    cli.logging.install()?;
    match cli.command {
        Command::Run(command) => block_on(command.execute()),
        Command::Produce(command) => block_on(command.execute()),
        Command::Consume(command) => block_on(command.execute()),
        Command::Topics(command) => block_on(command.execute()),
        Command::Try(command) => command.execute(),
        Command::Test(command) => command.execute(),
        Command::Validate(command) => command.execute(),
        Command::Plan(command) => block_on(command.execute()),
        Command::Diff(command) => block_on(command.execute()),
        Command::Graph(command) => command.execute(),
        Command::Eval(command) => command.execute(),
        Command::Status(command) => block_on(command.execute()),
        Command::Top(command) => block_on(command.execute()),
        Command::Add(command) => block_on(command.execute()),
        Command::Remove(command) => block_on(command.execute()),
        Command::History(command) => block_on(command.execute()),
        Command::Rollback(command) => block_on(command.execute()),
        Command::Redrive(command) => block_on(command.execute()),
        Command::Control(command) => block_on(command.execute()),
        Command::Query(command) => block_on(command.execute()),
        Command::Tap(command) => block_on(command.execute()),
        Command::Setup(command) => command.execute(Cli::command()),
    }
}

/// Runs a command on this thread. A log's own tasks get another, so that they go on while this one waits for a pipe.
fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    signals::suspend_between_transactions()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.map_err(|error| Failure::failed(format!("cannot start a thread: {error}")))?.block_on(command)
}

/// Applies to every flag what would otherwise have to be repeated on each.
fn with_shared_rules(command: clap::Command) -> clap::Command {
    let apply = |mut arg: Arg| {
        // Scripts and container files set a variable to nothing in order to unset it.
        if arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty()) {
            arg = arg.env(None);
        }
        // `graph` shares this variable with the commands that read data, and has no use for their formats.
        if arg.get_long() == Some("format")
            && !arg.get_possible_values().is_empty()
            && let Some(value) = arg.get_env().and_then(|name| std::env::var(name).ok())
            && value.parse().is_ok_and(|format: FileFormat| format != FileFormat::Json)
        {
            arg = arg.env(None);
        }
        if matches!(arg.get_action(), ArgAction::SetTrue) {
            arg = arg.value_parser(BoolishValueParser::new());
        }
        // A variable may hold a secret.
        arg.hide_env_values(true)
    };
    with_compact_help(command).mut_args(apply).mut_subcommands(with_shared_rules)
}

/// Keeps a command's description, but not the form that it would give `--help`: five lines for each flag.
fn with_compact_help(command: clap::Command) -> clap::Command {
    let Some(description) = command.get_long_about().cloned() else { return command };
    let template = "{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}";
    command.long_about(None).before_help(description).help_template(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_flags_have_variables(command: &clap::Command) {
        for arg in command.get_arguments() {
            let expected = arg.get_long().map(|long| format!("ANABRANCH_{}", long.to_uppercase().replace('-', "_")));
            assert_eq!(arg.get_env().and_then(|name| name.to_str()), expected.as_deref(), "in {}", command.get_name());
            assert!(arg.is_positional() || arg.get_long().is_some(), "{} has no long name", arg.get_id());
            assert!(!expected.unwrap_or_default().starts_with("ANABRANCH_VAR_"), "that prefix sets a topology's vars");
        }
        command.get_subcommands().for_each(assert_flags_have_variables);
    }

    #[test]
    fn every_flag_has_the_variable_of_its_name() {
        with_shared_rules(Cli::command()).debug_assert();
        assert_flags_have_variables(&Cli::command());
    }

    #[test]
    fn every_command_shows_examples() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains(&format!("  anabranch {}", command.get_name())), "in {}", command.get_name());
        }
    }
}
