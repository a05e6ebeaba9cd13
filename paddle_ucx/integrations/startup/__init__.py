"""The folder that `paddle-ucx run` puts first on the path of every Python that its command starts."""
