//! Gives every flag an environment variable.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

/// A flag of `serve` has `HOPFEED_FLAG`, and any other `HOPFEED_COMMAND_FLAG` unless it names its
/// own. So the variables of a server's container do not steer a build that is run in it.
pub fn with_variables(command: Command) -> Command {
    command
        .mut_args(|flag| with_variable(flag, ""))
        .mut_subcommands(|subcommand| {
            let prefix = match subcommand.get_name() {
                "serve" => String::new(),
                name => format!("{name}_"),
            };
            subcommand.mut_args(|flag| with_variable(flag, &prefix))
        })
}

fn with_variable(flag: Arg, prefix: &str) -> Arg {
    let name = match (flag.get_env(), flag.get_long()) {
        (Some(own), _) => own.to_string_lossy().into_owned(),
        (None, Some(long)) => format!("HOPFEED_{prefix}{long}")
            .replace('-', "_")
            .to_uppercase(),
        (None, None) => return flag,
    };
    // Templates leave a variable empty to say that it is not set.
    if std::env::var_os(&name).is_some_and(|value| value.is_empty()) {
        return flag.env(None);
    }
    let flag = flag.env(&*name.leak()).hide_env_values(true);
    match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ => flag,
    }
}
