"""Tell what a file is from its content."""

import re
from pathlib import Path

from latentprep.errors import Reason, Rejected
from latentprep.hashing import hash_file, stamp_of
from latentprep.media.info import MediaInfo, Source
from latentprep.media.pictures import probe_picture
from latentprep.media.video_probe import probe_video

# Raise this when a probe's result changes, so that remembered probes are taken again.
PROBE_VERSION = 1

_PLAYLIST = re.compile(
    rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat |\[playlist\]|(<\?xml[^>]*>\s*)?<MPD)"
)


def probe(path: Path) -> Source:
    """Describe and hash a file, or raise `Rejected`."""
    try:
        stamp = stamp_of(path)
        info = _describe(path)
        source = Source(path=path, stamp=stamp, sha256=hash_file(path), info=info)
        check_unchanged(source)
    except OSError as error:
        raise Rejected.from_os_error(error) from error
    return source


def check_unchanged(source: Source) -> None:
    if stamp_of(source.path) != source.stamp:
        raise Rejected("changed while it was in use. Run again to take it in.", Reason.CHANGED)


def _describe(path: Path) -> MediaInfo:
    if not path.is_file():  # opening a pipe would block for ever
        raise Rejected("is a folder or a device. List a media file.", Reason.NOT_MEDIA)
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise Rejected("is empty. Download or export it again.", Reason.NOT_MEDIA)
    if head.startswith(b"version https://git-lfs"):
        raise Rejected("is a Git LFS pointer. Run: git lfs pull", Reason.NOT_MEDIA)
    if _PLAYLIST.match(head):
        message = "is a playlist, which is never followed. List the media files themselves."
        raise Rejected(message, Reason.NOT_LOCAL)
    return probe_picture(path, head) or probe_video(path)
