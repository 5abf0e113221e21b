//! The flags for reaching a server, and one short call to it.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use hopfeed_client::{
    Access, Endpoint, Error, File, Hints, Kind, Location, Progress, Settings, Token,
};
use prost::Message;

use super::Outcome;

const DEADLINE: Duration = Duration::from_secs(10);
const HINTS: Hints = Hints {
    credentials: "see --token-file, --client-cert and --client-key",
    authority: "--tls-ca",
    certificate: "--client-cert",
};

#[derive(Debug, clap::Args)]
pub(super) struct AccessFlags {
    /// Send the first token in this file
    #[arg(
        long,
        value_name = "FILE",
        env = "HOPFEED_TOKEN_FILE",
        help_heading = "Access"
    )]
    pub token_file: Option<PathBuf>,
    /// For grpc+tls://, the authority to trust, as PEM [default: the system's]
    #[arg(
        long,
        value_name = "FILE",
        env = "HOPFEED_TLS_CA",
        help_heading = "Access"
    )]
    tls_ca: Option<PathBuf>,
    /// For mutual TLS, this client's certificate, as PEM
    #[arg(
        long,
        value_name = "FILE",
        env = "HOPFEED_CLIENT_CERT",
        help_heading = "Access"
    )]
    client_cert: Option<PathBuf>,
    /// The key of that certificate, as PEM
    #[arg(
        long,
        value_name = "FILE",
        env = "HOPFEED_CLIENT_KEY",
        help_heading = "Access"
    )]
    client_key: Option<PathBuf>,
}

/// The file, under the name of the flag or the variable that has named it.
fn named(path: &Option<PathBuf>, flag: &str, variable: &str) -> Option<File> {
    let is_variable = *path == env::var_os(variable).map(PathBuf::from);
    Some(File::new(
        if is_variable { variable } else { flag },
        path.clone()?,
    ))
}

impl AccessFlags {
    pub fn access(&self, to: &Location) -> Outcome<Access> {
        let files = [
            named(&self.tls_ca, "--tls-ca", "HOPFEED_TLS_CA"),
            named(&self.client_cert, "--client-cert", "HOPFEED_CLIENT_CERT"),
            named(&self.client_key, "--client-key", "HOPFEED_CLIENT_KEY"),
        ];
        let has_flag = files
            .iter()
            .flatten()
            .any(|file| file.setting.starts_with("--"));
        let tls_setting = files
            .iter()
            .flatten()
            .next()
            .map(|file| file.setting.clone());
        let [authority, certificate, key] = files;
        let token = named(&self.token_file, "--token-file", "HOPFEED_TOKEN_FILE").map(Token::File);
        let access = Access {
            token,
            authority,
            certificate,
            key,
            tls_setting,
            hints: HINTS,
        };
        access.check(to.is_tls)?;
        // Without a token a variable does no harm, and it may be meant for other servers.
        if has_flag && !to.is_tls {
            let flags = "--tls-ca, --client-cert and --client-key";
            return Err(
                format!("{flags} are for TLS, and {to} has none; write grpc+tls://").into(),
            );
        }
        Ok(access)
    }

    /// Returns the messages of the reply.
    pub fn call<Reply: Message + Default>(
        &self,
        uri: &str,
        path: &str,
        request: impl Message,
    ) -> Outcome<Vec<Reply>> {
        let location = Location::parse(uri)?;
        let (access, name) = (
            Arc::new(self.access(&location)?),
            format!("cli-{}", std::process::id()),
        );
        let endpoint = Endpoint::new(location, access, Settings::new(DEADLINE, DEADLINE, name));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let replies = runtime.block_on(call(&endpoint, path, request, DEADLINE));
        runtime.shutdown_background();
        Ok(replies.map_err(|error| match error.kind {
            Kind::Unreachable => format!("no server answers at {uri:?}: {error}; start one with `hopfeed serve`, or check the address"),
            _ => format!("the call to {uri:?} failed: {}", error.with_code()),
        })?)
    }
}

/// A gRPC call of any service, with one message as its request.
pub async fn call<Reply: Message + Default>(
    endpoint: &Endpoint,
    path: &str,
    request: impl Message,
    deadline: Duration,
) -> Result<Vec<Reply>, Error> {
    let mut message = vec![0];
    message.put_u32(request.encoded_len() as u32);
    message.extend(request.encode_to_vec());
    let (body, progress) = ([Bytes::from(message)], Progress::default());
    let replies = tokio::time::timeout(deadline, endpoint.call(path, &[], &body, &progress)).await;
    let decoded = replies
        .map_err(|_| Error::frozen(deadline))??
        .into_iter()
        .map(Reply::decode);
    decoded.collect::<Result<_, _>>().map_err(Error::bad_reply)
}
