//! The flags of `hopfeed serve` that say who may call.

use std::env;
use std::path::PathBuf;

use hopfeed_client::{File, Hints, Token};
use hopfeed_server::{Access, AccessError};

const CREDENTIAL_VARIABLES: [&str; 2] = ["HOPFEED_TOKEN_FILE", "HOPFEED_TLS_CLIENT_CA"];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Access, for every call but health")]
pub struct GuardFlags {
    /// Require one of the bearer tokens in this file, which has one a line
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Require TLS, with this certificate chain (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require a client certificate that one of these authorities has signed (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// The authority of the other shards' certificates (PEM) [default: --tls-cert]
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Serve stores to other users, and beyond loopback, with no token or client certificate
    #[arg(long)]
    allow_anonymous: bool,
}

impl GuardFlags {
    pub fn scheme(&self) -> &'static str {
        match self.tls_cert {
            Some(_) => "grpc+tls",
            None => "grpc",
        }
    }

    /// The demo graph by itself is no secret.
    pub fn access(&self, has_stores: bool) -> Result<Access, AccessError> {
        let mut access = Access::default();
        if self.allow_anonymous || !has_stores {
            access.allow_anonymous();
        }
        if let Some(file) = &self.token_file {
            access.require_token(file)?;
        }
        if let Some(identity) = self.tls_cert.as_deref().zip(self.tls_key.as_deref()) {
            access.require_tls(identity, self.tls_client_ca.as_deref())?;
        }
        // A template that failed to fill one in meant to guard the server, even on loopback.
        let empty = (CREDENTIAL_VARIABLES.into_iter())
            .find(|name| env::var_os(name).is_some_and(|value| value.is_empty()));
        match empty {
            Some(variable) if access.is_unguarded() => Err(AccessError::EmptyVariable { variable }),
            _ => Ok(access),
        }
    }

    /// A shard calls its peers with what it asks of its own callers.
    pub fn credentials(&self) -> hopfeed_client::Access {
        let file = |flag, path: &Option<PathBuf>| Some(File::new(flag, path.clone()?));
        let (authority, own) = (
            file("--tls-ca", &self.tls_ca),
            file("--tls-cert", &self.tls_cert),
        );
        let is_mutual = |_: &File| self.tls_client_ca.is_some();
        hopfeed_client::Access {
            token: file("--token-file", &self.token_file).map(Token::File),
            tls_setting: own
                .as_ref()
                .or(authority.as_ref())
                .map(|file| file.setting.clone()),
            authority: authority.or(own.clone()),
            certificate: own.filter(is_mutual),
            key: file("--tls-key", &self.tls_key).filter(is_mutual),
            hints: Hints {
                credentials: "give all shards the same --token-file",
                authority: "--tls-ca",
                certificate: "--tls-cert",
            },
        }
    }
}
