"""Media with a known truth, made by an ffmpeg that is independent of the code under test."""

import subprocess

import numpy as np

CORNERS = np.array([(210, 50, 30), (30, 170, 70), (50, 70, 210), (230, 190, 50)])
BITS = 8
H264 = "-vf scale=out_color_matrix=bt709 -colorspace bt709 -c:v libx264 -crf 10 -pix_fmt yuv420p"
LOSSLESS = "-c:v ffv1 -pix_fmt bgr0"


def card(number, height=64, width=96):
    """A colour in each corner, and `number` in binary across the middle."""
    pixels = np.empty((height, width, 3), np.uint8)
    lower, right = np.arange(height) >= height / 2, np.arange(width) >= width / 2
    pixels[...] = CORNERS[2 * lower[:, None] + right]
    bits = number >> (BITS - 1 - np.arange(width) * BITS // width) & 1
    pixels[height * 3 // 8 : height * 5 // 8] = 255 * bits[:, None]
    return pixels


def cards(count, height=64, width=96, first=0):
    return np.stack([card(first + number, height, width) for number in range(count)])


def noise(seed, count=9, height=32, width=48):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def numbers_on(frames):
    _, height, width, _ = frames.shape
    cells = frames[:, height // 2, ((np.arange(BITS) + 0.5) * width / BITS).astype(int), 1]
    return ((cells > 127) @ (1 << np.arange(BITS))[::-1]).tolist()


def corners_of(frame):
    height, width, _ = frame.shape
    rows, columns = (height // 8, -1 - height // 8), (width // 8, -1 - width // 8)
    return np.array([frame[row, column] for row in rows for column in columns], int)


def ffmpeg(*arguments, stdin=b""):
    """Strings are split into words, and paths are kept whole."""
    import imageio_ffmpeg  # here, since it is too large to carry to a GPU host

    words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *words]
    done = subprocess.run(command, input=stdin, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def write_video(path, frames, options=H264, fps=24):
    path.parent.mkdir(parents=True, exist_ok=True)
    _, height, width, channels = frames.shape
    source = f"-f rawvideo -pix_fmt {'rgba' if channels == 4 else 'rgb24'} -s {width}x{height}"
    ffmpeg(source, f"-r {fps} -i -", options, path, stdin=frames.tobytes())
    return path


def play(path, height, width, options=""):
    """Return every frame as ffmpeg shows it."""
    flags = "-sws_flags accurate_rnd+full_chroma_int -fps_mode passthrough"
    data = ffmpeg("-i", path, options, flags, "-f rawvideo -pix_fmt rgb24 -")
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)


def write_holed_video(path):
    """It probes well, and fails to decode."""
    data = bytearray(write_video(path, noise(1, 17), f"{H264} -bf 0").read_bytes())
    data[-1500:-1100] = b"\xff" * 400
    path.write_bytes(data)
