from hotstage.cli.main import main

main()
