//! A TCP connection, with or without TLS, that notices when its server gives no sign of life.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use futures::FutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, CertificateError};
use tokio_util::either::Either;

use crate::{Access, Error, Hints, Kind, Location};

/// After this much silence, the server is asked for a sign of life.
const QUIET: Duration = Duration::from_secs(1);
/// rustls asks for one record at a time, which would be a system call for each 16 KB.
const CIPHERTEXT_BYTES: usize = 128 << 10;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10));

pub(super) struct Socket {
    stream: Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>,
    patience: Duration,
    hints: Hints,
}

pub(super) async fn connect_tcp(
    address: SocketAddr,
    patience: Duration,
) -> Result<TcpStream, Error> {
    let connecting = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream)
            .set_tcp_keepalive(&KEEPALIVE)
            .map(|()| stream)
    };
    let connected = timeout(patience, connecting)
        .await
        .map_err(|_| Error::frozen(patience))?;
    connected.map_err(|cause| Error::new(Kind::Unreachable, format!("cannot connect: {cause}")))
}

fn lost(cause: io::Error, hints: Hints) -> Error {
    use rustls::Error::{AlertReceived, InvalidCertificate};

    let Hints {
        authority,
        certificate,
        ..
    } = hints;
    let (kind, advice) = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        None => return Error::new(Kind::Broken, format!("the connection broke: {cause}")),
        Some(InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        )) => (
            Kind::Distrusted,
            "write the host as the server's certificate names it".into(),
        ),
        Some(InvalidCertificate(CertificateError::Other(_))) => (
            Kind::Distrusted,
            "if the server's certificate is an authority's, make it again with `-addext \
             basicConstraints=CA:FALSE`"
                .into(),
        ),
        Some(InvalidCertificate(_)) => (
            Kind::Distrusted,
            format!("give the authority that signed the server's certificate with {authority}"),
        ),
        Some(AlertReceived(_)) => (
            Kind::Distrusted,
            format!("check that the server trusts {certificate}"),
        ),
        Some(_) => (Kind::Broken, NO_TLS.into()),
    };
    Error::new(kind, format!("TLS failed: {cause}; {advice}"))
}

const NO_TLS: &str = "if the server has no TLS, write grpc://";

impl Socket {
    pub async fn connect(
        location: &Location,
        address: SocketAddr,
        access: &Access,
        patience: Duration,
    ) -> Result<Self, Error> {
        let (tls, hints) = (
            location.is_tls.then(|| access.tls()).transpose()?,
            access.hints,
        );
        let tcp = connect_tcp(address, patience).await?;
        let Some(config) = tls else {
            return Ok(Self {
                stream: Either::Left(tcp),
                patience,
                hints,
            });
        };
        // The certificate is for the name, and not for whichever address it has today.
        let name = ServerName::try_from(location.host.clone()).map_err(|_| {
            Error::new(
                Kind::BadSetting,
                format!("no certificate can name the host of {location}"),
            )
        })?;
        let shaking = TlsConnector::from(config)
            .connect(name, BufReader::with_capacity(CIPHERTEXT_BYTES, tcp));
        let secured = timeout(patience, shaking)
            .await
            .map_err(|_| Error::frozen(patience))?;
        let secured = secured.map_err(|cause| {
            match cause.get_ref().is_some_and(|of| of.is::<rustls::Error>()) {
                true => lost(cause, hints),
                false => Error::new(Kind::Broken, format!("TLS failed: {cause}; {NO_TLS}")),
            }
        })?;
        Ok(Self {
            stream: Either::Right(Box::new(secured)),
            patience,
            hints,
        })
    }

    /// Reads at least one byte. After a silence it sends `probe`, which the server has to answer.
    pub async fn read(&mut self, into: &mut [u8], probe: &[u8]) -> Result<usize, Error> {
        // Counting waits, not reading a clock, forgives the time that this process was suspended.
        let (quiet, mut waited) = (QUIET.min(self.patience), Duration::ZERO);
        loop {
            match timeout(quiet, self.stream.read(into)).await {
                Ok(Ok(0)) => {
                    return Err(Error::new(Kind::Broken, "the server closed the connection"));
                }
                Ok(read) => return read.map_err(|cause| lost(cause, self.hints)),
                Err(_) if waited >= self.patience => return Err(Error::frozen(self.patience)),
                Err(_) if waited.is_zero() => self.write(probe).await?,
                Err(_) => {}
            }
            waited += quiet;
        }
    }

    /// Reads what has come, if anything has. The end of the connection is 0 bytes.
    pub fn try_read(&mut self, into: &mut [u8]) -> Option<usize> {
        self.stream
            .read(into)
            .now_or_never()
            .map(|read| read.unwrap_or(0))
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        let (limit, hints, silence) = (QUIET + self.patience, self.hints, |_| {
            Error::frozen(self.patience)
        });
        while !bytes.is_empty() {
            let written = timeout(limit, self.stream.write(bytes))
                .await
                .map_err(silence)?;
            bytes = &bytes[written.map_err(|cause| lost(cause, hints))?..];
        }
        let flushed = timeout(limit, self.stream.flush()).await.map_err(silence)?;
        flushed.map_err(|cause| lost(cause, hints))
    }
}

impl Drop for Socket {
    /// Closing alone would not stop the server if a forked child has the socket too.
    fn drop(&mut self) {
        let tcp = match &self.stream {
            Either::Left(tcp) => tcp,
            Either::Right(tls) => tls.get_ref().0.get_ref(),
        };
        let _ = SockRef::from(tcp).shutdown(Shutdown::Both);
    }
}
