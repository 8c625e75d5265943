import pytest


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Write a file and return its path. One folder serves all of a property's examples."""
    folder = tmp_path_factory.mktemp("fuzz")

    def save(name: str, content: str | bytes) -> str:
        data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
        return str(folder / name)

    return save
