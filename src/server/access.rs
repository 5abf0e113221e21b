//! Who may call: TLS, client certificates and bearer tokens, or else the server's own user.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use hopfeed_client::{File, crypto_provider};
use hopfeed_proto::{Reason, Refusal};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::{Choice, ConstantTimeEq};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::WebPkiClientVerifier;

use super::connections::Caller;

const REMEDY: &str = "give it a --token-file (`openssl rand -hex 32` makes a token) or a \
                      --tls-client-ca, or pass --allow-anonymous";

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error(transparent)]
    File(#[from] hopfeed_client::Error),
    #[error("{flag} {address} would let anyone who can reach it read from this server; {REMEDY}")]
    Exposed {
        flag: &'static str,
        address: SocketAddr,
    },

    #[error("this server cannot tell its own user from the machine's others ({0}); {REMEDY}")]
    UnknownUsers(io::Error),

    #[error("{variable} is set but empty, so anyone could read from this server; {REMEDY}")]
    EmptyVariable { variable: &'static str },
}

/// By default, only the server's own user and this machine's system accounts may.
#[derive(Default)]
pub struct Access {
    tokens: Vec<String>,
    tls: Option<TlsAcceptor>,
    wants_certificate: bool,
    allows_anonymous: bool,
}

impl fmt::Debug for Access {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Access").finish_non_exhaustive()
    }
}

impl Access {
    pub fn require_token(&mut self, file: &Path) -> Result<(), AccessError> {
        self.tokens = File::new("--token-file", file).tokens(usize::MAX)?;
        Ok(())
    }

    pub fn require_tls(
        &mut self,
        (certificate, key): (&Path, &Path),
        client_authority: Option<&Path>,
    ) -> Result<(), AccessError> {
        let verifier = match client_authority.map(|path| File::new("--tls-client-ca", path)) {
            None => WebPkiClientVerifier::no_client_auth(),
            // Health needs no certificate. Every other call is checked.
            Some(file) => {
                WebPkiClientVerifier::builder_with_provider(file.authorities()?, crypto_provider())
                    .allow_unauthenticated()
                    .build()
                    .map_err(|cause| file.unusable(cause))?
            }
        };
        let (chain, key) = (
            File::new("--tls-cert", certificate).certificates()?,
            File::new("--tls-key", key),
        );
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has the usual versions")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key.private_key()?)
            .map_err(|cause| key.unusable(cause))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        self.tls = Some(Arc::new(config).into());
        self.wants_certificate = client_authority.is_some();
        Ok(())
    }

    /// Lets anyone call without credentials, on any address. It waives none that are required.
    pub fn allow_anonymous(&mut self) {
        self.allows_anonymous = true;
    }

    fn is_anonymous(&self) -> bool {
        self.tokens.is_empty() && !self.wants_certificate
    }

    /// Whether callers need no credentials although the user has not said so.
    pub fn is_unguarded(&self) -> bool {
        self.is_anonymous() && !self.allows_anonymous
    }

    pub(super) fn tls(&self) -> Option<&TlsAcceptor> {
        self.tls.as_ref()
    }

    /// Why it would be unwise to listen beyond loopback.
    pub(super) fn weakness(&self) -> Option<&'static str> {
        match (self.is_anonymous(), &self.tls) {
            (true, _) => Some("anyone who can reach it can read from it"),
            (false, None) => Some("tokens travel unencrypted; give it --tls-cert and --tls-key"),
            (false, Some(_)) => None,
        }
    }

    pub(super) fn check(&self, caller: &Caller, headers: &HeaderMap) -> Result<(), Refusal> {
        let refuse = |problem| Err(Refusal::new(Reason::BadCredentials, problem));
        if self.tls.is_some() && !caller.is_encrypted {
            let problem = "this server takes only TLS; connect to grpc+tls://HOST:PORT";
            return Err(Refusal::new(Reason::NeedsTls, problem));
        }
        if self.wants_certificate && !caller.has_certificate {
            return refuse("this server needs a client certificate, and none was given");
        }
        if self.is_unguarded() && !caller.is_trusted_user {
            return Err(Refusal::new(
                Reason::OtherUser,
                "this server answers only the user who started it; to share it, start it with \
                 --token-file or --allow-anonymous",
            ));
        }
        if self.tokens.is_empty() {
            return Ok(());
        }
        let given = (headers.get(AUTHORIZATION))
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some((_, given)) = given else {
            return refuse("this server needs a bearer token, and none was given");
        };
        let matches = (self.tokens.iter()).map(|own| own.as_bytes().ct_eq(given.trim().as_bytes()));
        match matches
            .fold(Choice::from(0), |any, equal| any | equal)
            .into()
        {
            true => Ok(()),
            false => refuse("the token is not one of those in the server's --token-file"),
        }
    }
}
