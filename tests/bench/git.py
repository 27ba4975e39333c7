import subprocess


def run_git(*arguments):
    author = ["-c", "user.name=test", "-c", "user.email="]
    return subprocess.check_output(["git", *author, *arguments], text=True).strip()
