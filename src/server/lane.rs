//! Keeps health checks from waiting behind batches.
//!
//! A connection starts on the runtime that accepted it, which does little else. At its first Flight
//! call it moves to the one whose threads are busy writing chunks.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::rt::Executor;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

/// Where the tasks of one connection run.
#[derive(Clone)]
pub(super) struct Lane {
    streams: Handle,
    moved: CancellationToken,
}

impl Lane {
    pub fn new(streams: Handle) -> Self {
        Self {
            streams,
            moved: CancellationToken::new(),
        }
    }

    pub fn move_to_streams(&self) {
        self.moved.cancel();
    }

    pub fn follow(&self, stream: TcpStream) -> Socket {
        Socket {
            stream: Some(stream),
            lane: Some(self.clone()),
        }
    }

    /// Dropping this drops the connection, wherever it runs.
    pub async fn run<T: Send + 'static>(
        &self,
        connection: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, JoinError> {
        let mut connection = Box::pin(connection);
        if let Some(ended) = self.moved.run_until_cancelled(&mut connection).await {
            return Ok(ended);
        }
        let mut task = JoinSet::new();
        task.spawn_on(connection, &self.streams);
        task.join_next().await.expect("it has a task")
    }
}

impl<Call: Future<Output: Send> + Send + 'static> Executor<Call> for Lane {
    fn execute(&self, call: Call) {
        match self.moved.is_cancelled() {
            true => self.streams.spawn(call),
            false => tokio::spawn(call),
        };
    }
}

/// It moves with its lane. Otherwise the first runtime would have to wake the second for each read.
pub(super) struct Socket {
    /// A move that fails loses it.
    stream: Option<TcpStream>,
    /// Until it has moved.
    lane: Option<Lane>,
}

impl Socket {
    fn stream(self: Pin<&mut Self>, context: &Context) -> io::Result<Pin<&mut TcpStream>> {
        let Self { stream, lane } = self.get_mut();
        if let Some(lane) = lane.take_if(|lane| lane.moved.is_cancelled())
            && let Some(old) = stream.take()
        {
            let _entered = lane.streams.enter();
            *stream = Some(TcpStream::from_std(old.into_std()?)?);
            // A read that waited on the first runtime has to begin again.
            context.waker().wake_by_ref();
        }
        (stream.as_mut().map(Pin::new)).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}
