from wardfed_deploy.cli import main

main()
