//! What lets a client in: a token, the authority that it trusts, and its certificate.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{CipherSuite, ClientConfig, RootCertStore};

use super::verifier::Verifier;
use crate::{Error, Kind};

/// A file of secrets or certificates. No error quotes it.
#[derive(Clone)]
pub struct File {
    /// The flag, argument or variable that has named it.
    pub setting: String,
    pub path: PathBuf,
}

#[derive(Clone)]
pub enum Token {
    Text(String),
    /// The first in this file.
    File(File),
}

/// What the user calls the settings, for advice in errors.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub credentials: &'static str,
    pub authority: &'static str,
    pub certificate: &'static str,
}

/// Files are read for each new connection, so that a long job takes up renewed ones. It has no
/// `Debug`, because it holds secrets.
#[derive(Clone, Default)]
pub struct Access {
    pub token: Option<Token>,
    /// Without it, the system's authorities are trusted.
    pub authority: Option<File>,
    pub certificate: Option<File>,
    pub key: Option<File>,
    /// The name of a setting by which the user has asked for TLS.
    pub tls_setting: Option<String>,
    pub hints: Hints,
}

static SYSTEM_AUTHORITIES: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
});

/// It lacks post-quantum key exchange, but the alternative adds minutes of C to every build.
#[allow(deprecated)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    let mut provider = ring::default_provider();
    // Encryption is a quarter of a batch's cost, and AES-128 has ten rounds where AES-256 has 14.
    (provider.cipher_suites).sort_by_key(|of| of.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

impl File {
    pub fn new(setting: &str, path: impl Into<PathBuf>) -> Self {
        Self {
            setting: setting.into(),
            path: path.into(),
        }
    }

    pub fn unusable(&self, cause: impl Display) -> Error {
        let Self { setting, path } = self;
        Error::new(
            Kind::BadSetting,
            format!("cannot use {path:?} for {setting}: {cause}"),
        )
    }

    /// Without the byte order mark that some editors add. An error does not show the path, which
    /// may be the secret itself, given by mistake.
    pub fn text(&self) -> Result<String, Error> {
        let text = std::fs::read_to_string(&self.path).map_err(|cause| {
            let (setting, advice) = (&self.setting, "it takes the path of a file");
            Error::new(
                Kind::BadSetting,
                format!("cannot read the file that {setting} names: {cause}; {advice}"),
            )
        })?;
        Ok(text.trim_start_matches('\u{feff}').into())
    }

    /// The first `most`, and at least one. Each has a line, and `#` starts a comment line.
    pub fn tokens(&self, most: usize) -> Result<Vec<String>, Error> {
        let text = self.text()?;
        let lines = text.split(['\n', '\r']).map(str::trim);
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        match Vec::from_iter(lines.take(most).map(String::from)) {
            tokens if tokens.is_empty() => {
                Err(self.unusable("it is empty; `openssl rand -hex 32` makes a token"))
            }
            tokens if tokens.iter().all(|token| is_token(token)) => Ok(tokens),
            _ => Err(self.unusable("a line has a space or is not ASCII; write one token a line")),
        }
    }

    /// PEM that was pasted may be indented.
    fn pem(&self) -> Result<String, Error> {
        Ok(Vec::from_iter(self.text()?.lines().map(str::trim)).join("\n"))
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match CertificateDer::pem_slice_iter(self.pem()?.as_bytes()).collect::<Result<Vec<_>, _>>()
        {
            Ok(found) if !found.is_empty() => Ok(found),
            _ => Err(self.unusable("it has no certificate in PEM form")),
        }
    }

    pub fn authorities(&self) -> Result<Arc<RootCertStore>, Error> {
        let mut roots = RootCertStore::empty();
        for root in self.certificates()? {
            roots.add(root).map_err(|cause| self.unusable(cause))?;
        }
        Ok(roots.into())
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        PrivateKeyDer::from_pem_slice(self.pem()?.as_bytes())
            .map_err(|_| self.unusable("it has no unencrypted private key in PEM form"))
    }
}

fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

impl Access {
    /// Finds what is wrong with the settings, before anything is sent.
    pub fn check(&self, is_tls: bool) -> Result<(), Error> {
        self.bearer(is_tls)?;
        is_tls.then(|| self.tls()).transpose().map(drop)
    }

    /// The value of the header `authorization`.
    pub(super) fn bearer(&self, is_tls: bool) -> Result<Option<String>, Error> {
        let refuse = |problem: String| Err(Error::new(Kind::BadSetting, problem));
        let token = match &self.token {
            None => return Ok(None),
            Some(Token::File(file)) => file.tokens(1)?.swap_remove(0),
            Some(Token::Text(text)) if is_token(text) => text.clone(),
            Some(Token::Text(_)) => return refuse("a token is ASCII text without spaces".into()),
        };
        match self.tls_setting.as_ref().filter(|_| !is_tls) {
            None => Ok(Some(format!("Bearer {token}"))),
            Some(setting) => refuse(format!(
                "grpc:// has no TLS, so the token would travel in clear in spite of {setting}; \
                 write grpc+tls://, or remove that setting"
            )),
        }
    }

    pub(super) fn tls(&self) -> Result<Arc<ClientConfig>, Error> {
        let verifier = match &self.authority {
            Some(file) => Verifier::new(file.authorities()?, file.certificates()?)?,
            None => Verifier::new(SYSTEM_AUTHORITIES.clone(), Vec::new())?,
        };
        let builder = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has the usual versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let other = &certificate.setting;
                (builder.with_client_auth_cert(certificate.certificates()?, key.private_key()?))
                    .map_err(|cause| {
                        key.unusable(format!("it is not the key of {other}: {cause}"))
                    })?
            }
            (Some(file), None) | (None, Some(file)) => {
                return Err(
                    file.unusable("a client's certificate and its key go together; give both")
                );
            }
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config.into())
    }
}
